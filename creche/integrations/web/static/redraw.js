// Any module may ask for the page to be drawn again. Requests made together share one drawing.

let draw;
let due = false;
const afterwards = [];

export function drawWith(fn) {
  draw = fn;
  redraw();
}

/** `then` runs once the document has been patched. */
export function redraw(then) {
  if (typeof then === "function") afterwards.push(then);
  if (due) return;
  due = true;
  queueMicrotask(() => {
    due = false;
    draw();
    for (const fn of afterwards.splice(0)) fn();
  });
}
