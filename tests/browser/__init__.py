"""The web page in real browsers. As a package, it shares one browser and closes it after."""
