PRAGMA page_size = 2048;
PRAGMA application_id = 1668440936;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE flows (
    seq INTEGER PRIMARY KEY,
    flow_id TEXT NOT NULL UNIQUE,
    owner_key TEXT NOT NULL,
    requester_origin TEXT,
    controller_id TEXT NOT NULL,
    revision INTEGER NOT NULL,
    status TEXT NOT NULL CHECK (status IN (
        'queued', 'running', 'waiting', 'blocked', 'succeeded', 'failed', 'cancelled', 'lost')),
    notify_policy TEXT NOT NULL CHECK (notify_policy IN ('done_only', 'state_changes', 'silent')),
    goal TEXT NOT NULL,
    current_step TEXT,
    blocked_task_id TEXT,
    blocked_summary TEXT,
    cancel_requested_at INTEGER,
    created_at INTEGER NOT NULL,
    updated_at INTEGER NOT NULL,
    ended_at INTEGER,
    wait_json TEXT,
    state_json TEXT
) STRICT;
INSERT INTO "flows" VALUES(1,'01b8dafc-a280-7005-aa45-f11d33d16db0','r',NULL,'creche/session',1,'waiting','done_only','Review',NULL,NULL,NULL,NULL,1893459600000,1893459600000,NULL,'{"for":"running"}','{"round":1}');
CREATE TABLE history (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    task_id TEXT NOT NULL REFERENCES tasks (task_id) ON DELETE CASCADE,
    at INTEGER NOT NULL,
    kind TEXT NOT NULL,
    status TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    detail TEXT
) STRICT;
INSERT INTO "history" VALUES(1,'01b8dafc-a280-7000-b50b-1ef8df745679',1893459600000,'created','queued',1,NULL);
INSERT INTO "history" VALUES(2,'01b8dafc-a280-7000-b50b-1ef8df745679',1893459600000,'started','running',1,NULL);
INSERT INTO "history" VALUES(3,'01b8dafc-a280-7001-bd4e-ce4bdf746009',1893459600000,'created','queued',1,NULL);
INSERT INTO "history" VALUES(4,'01b8dafc-a280-7001-bd4e-ce4bdf746009',1893459600000,'started','running',1,NULL);
INSERT INTO "history" VALUES(5,'01b8dafc-a280-7000-b50b-1ef8df745679',1893459600000,'succeeded','succeeded',1,NULL);
INSERT INTO "history" VALUES(6,'01b8dafc-a280-7001-bd4e-ce4bdf746009',1893459600000,'succeeded','succeeded',1,NULL);
INSERT INTO "history" VALUES(7,'01b8dafc-a280-7000-93d1-7ef333d14194',1893459600000,'created','queued',1,NULL);
INSERT INTO "history" VALUES(8,'01b8dafc-a280-7000-93d1-7ef333d14194',1893459600000,'started','running',1,NULL);
INSERT INTO "history" VALUES(9,'01b8dafc-a280-7000-93d1-7ef333d14194',1893459600000,'succeeded','succeeded',1,NULL);
INSERT INTO "history" VALUES(10,'01b8dafc-a280-7001-beef-5cda33d147d3',1893459600000,'created','queued',1,NULL);
INSERT INTO "history" VALUES(11,'01b8dafc-a280-7001-beef-5cda33d147d3',1893459600000,'started','running',1,NULL);
INSERT INTO "history" VALUES(12,'01b8dafc-a280-7001-beef-5cda33d147d3',1893459600000,'succeeded','succeeded',1,NULL);
INSERT INTO "history" VALUES(13,'01b8dafc-a280-7002-85a8-bc4733d14ab7',1893459600000,'created','queued',1,NULL);
INSERT INTO "history" VALUES(14,'01b8dafc-a280-7002-85a8-bc4733d14ab7',1893459600000,'started','running',1,NULL);
INSERT INTO "history" VALUES(15,'01b8dafc-a280-7002-85a8-bc4733d14ab7',1893459600000,'succeeded','succeeded',1,NULL);
INSERT INTO "history" VALUES(16,'01b8dafc-a280-7003-b762-0ea533d156c8',1893459600000,'created','queued',1,NULL);
INSERT INTO "history" VALUES(17,'01b8dafc-a280-7003-b762-0ea533d156c8',1893459600000,'started','running',1,NULL);
INSERT INTO "history" VALUES(18,'01b8dafc-a280-7003-b762-0ea533d156c8',1893459600000,'succeeded','succeeded',1,NULL);
INSERT INTO "history" VALUES(19,'01b8dafc-a280-7004-8cd5-fac833d16269',1893459600000,'created','queued',1,NULL);
INSERT INTO "history" VALUES(20,'01b8dafc-a280-7004-8cd5-fac833d16269',1893459600000,'started','running',1,NULL);
INSERT INTO "history" VALUES(21,'01b8dafc-a280-7003-b762-0ea533d156c8',1893459600000,'delivery','succeeded',1,'failed: no such room');
INSERT INTO "history" VALUES(22,'01b8dafc-a280-7001-beef-5cda33d147d3',1893459600000,'delivery','succeeded',1,'delivered');
INSERT INTO "history" VALUES(23,'01b8dafc-a280-7004-8cd5-fac833d16269',1893459600000,'succeeded','succeeded',1,NULL);
INSERT INTO "history" VALUES(24,'01b8dafc-a280-7006-8e8b-f24933d17620',1893459600000,'created','queued',1,NULL);
INSERT INTO "history" VALUES(25,'01b8dafc-a280-7007-bf8b-08fa33d178e9',1893459600000,'created','running',1,NULL);
INSERT INTO "history" VALUES(26,'01b8dafc-a280-7007-bf8b-08fa33d178e9',1893459600000,'progress','running',1,'half way');
INSERT INTO "history" VALUES(27,'01b8dafc-a280-7008-ac70-97dd33d17f6c',1893459600000,'created','queued',1,NULL);
INSERT INTO "history" VALUES(28,'01b8dafc-a280-7008-ac70-97dd33d17f6c',1893459600000,'started','running',1,NULL);
INSERT INTO "history" VALUES(29,'01b8dafc-a280-7009-b784-32f633d1891f',1893459600000,'created','queued',1,NULL);
INSERT INTO "history" VALUES(30,'01b8dafc-a280-700a-aaa9-5dd533d1915f',1893459600000,'created','queued',1,NULL);
CREATE TABLE hosts (
    host_id TEXT NOT NULL PRIMARY KEY,
    pid INTEGER NOT NULL,
    birth TEXT,
    seen_at INTEGER NOT NULL,
    definitions TEXT NOT NULL,
    lanes TEXT NOT NULL,
    backings TEXT NOT NULL
) STRICT;
INSERT INTO "hosts" VALUES('01b8dac5-b400-7000-9b3d-2eb233d120fe',0,NULL,1893456000000,'["endless", "errand"]','["default", "narrow"]','[]');
CREATE TABLE imported (
    kind TEXT NOT NULL,
    id TEXT NOT NULL,
    PRIMARY KEY (kind, id)
) STRICT, WITHOUT ROWID;
CREATE TABLE jobs (
    job_id TEXT NOT NULL,
    owner_key TEXT NOT NULL,
    scope_kind TEXT NOT NULL CHECK (scope_kind IN ('session', 'system')),
    expr TEXT NOT NULL,
    tz TEXT NOT NULL,
    definition TEXT NOT NULL,
    requester_origin TEXT,
    notify TEXT NOT NULL CHECK (notify IN ('done_only', 'state_changes', 'silent')),
    label TEXT,
    timeout REAL,
    lane TEXT,
    priority INTEGER NOT NULL,
    missed TEXT NOT NULL CHECK (missed IN ('once', 'all', 'skip')),
    overlap INTEGER NOT NULL,
    next_at INTEGER,
    last_at INTEGER,
    last_task_id TEXT,
    arguments TEXT NOT NULL,
    PRIMARY KEY (scope_kind, owner_key, job_id)
) STRICT;
INSERT INTO "jobs" VALUES('hourly','s','session','0 * * * *','UTC','errand',NULL,'silent',NULL,NULL,NULL,0,'all',0,1893463200000,1893459600000,'01b8dafc-a280-7000-b50b-1ef8df745679','{"what":"s"}');
INSERT INTO "jobs" VALUES('hourly','t','session','0 * * * *','UTC','errand',NULL,'silent',NULL,NULL,NULL,0,'all',0,1893463200000,1893459600000,'01b8dafc-a280-7001-bd4e-ce4bdf746009','{"what":"t"}');
INSERT INTO "jobs" VALUES('nightly','ops','system','0 3 * * *','Asia/Tokyo','errand',NULL,'silent',NULL,NULL,NULL,0,'once',0,1893520800000,NULL,NULL,'{"what":"ops"}');
CREATE TABLE journal (
    task_id TEXT NOT NULL REFERENCES tasks (task_id) ON DELETE CASCADE,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    occurrence INTEGER NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (task_id, kind, name, occurrence)
) STRICT;
INSERT INTO "journal" VALUES('01b8dafc-a280-7000-b50b-1ef8df745679','arguments','',0,'{"what":"s"}');
INSERT INTO "journal" VALUES('01b8dafc-a280-7001-bd4e-ce4bdf746009','arguments','',0,'{"what":"t"}');
INSERT INTO "journal" VALUES('01b8dafc-a280-7000-b50b-1ef8df745679','result','',0,'"s (old)"');
INSERT INTO "journal" VALUES('01b8dafc-a280-7001-bd4e-ce4bdf746009','result','',0,'"t (old)"');
INSERT INTO "journal" VALUES('01b8dafc-a280-7000-93d1-7ef333d14194','arguments','',0,'{"what":"inbox"}');
INSERT INTO "journal" VALUES('01b8dafc-a280-7000-93d1-7ef333d14194','result','',0,'"inbox (old)"');
INSERT INTO "journal" VALUES('01b8dafc-a280-7001-beef-5cda33d147d3','arguments','',0,'{"what":"delivered"}');
INSERT INTO "journal" VALUES('01b8dafc-a280-7001-beef-5cda33d147d3','result','',0,'"delivered (old)"');
INSERT INTO "journal" VALUES('01b8dafc-a280-7002-85a8-bc4733d14ab7','arguments','',0,'{"what":"refused"}');
INSERT INTO "journal" VALUES('01b8dafc-a280-7002-85a8-bc4733d14ab7','result','',0,'"refused (old)"');
INSERT INTO "journal" VALUES('01b8dafc-a280-7003-b762-0ea533d156c8','arguments','',0,'{"what":"given up"}');
INSERT INTO "journal" VALUES('01b8dafc-a280-7003-b762-0ea533d156c8','result','',0,'"given up (old)"');
INSERT INTO "journal" VALUES('01b8dafc-a280-7004-8cd5-fac833d16269','arguments','',0,'{"what":"in flight"}');
INSERT INTO "journal" VALUES('01b8dafc-a280-7004-8cd5-fac833d16269','result','',0,'"in flight (old)"');
INSERT INTO "journal" VALUES('01b8dafc-a280-7009-b784-32f633d1891f','arguments','',0,'{"what":"keyed"}');
INSERT INTO "journal" VALUES('01b8dafc-a280-700a-aaa9-5dd533d1915f','arguments','',0,'{"what":"urgent"}');
CREATE TABLE notices (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    key TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    task_id TEXT NOT NULL REFERENCES tasks (task_id) ON DELETE CASCADE,
    session_key TEXT NOT NULL,
    scope_kind TEXT NOT NULL,
    origin TEXT,
    status TEXT NOT NULL,
    channel TEXT,
    due_at INTEGER CHECK (due_at IS NOT NULL OR channel IS NULL),
    failures INTEGER NOT NULL DEFAULT 0,
    holder TEXT REFERENCES hosts ON DELETE SET NULL,
    text TEXT NOT NULL
) STRICT;
INSERT INTO "notices" VALUES(1,'flow-event:01b8dafc-a280-7000-93d1-7ef333d14194:01b8dafc-a280-7000-93d1-7ef333d14194:1893459600000:running','started','01b8dafc-a280-7000-93d1-7ef333d14194','inbox','session',NULL,'running',NULL,NULL,0,NULL,'Background task started: inbox.');
INSERT INTO "notices" VALUES(2,'flow-terminal:01b8dafc-a280-7000-93d1-7ef333d14194:01b8dafc-a280-7000-93d1-7ef333d14194:succeeded:default','terminal','01b8dafc-a280-7000-93d1-7ef333d14194','inbox','session',NULL,'succeeded',NULL,NULL,0,NULL,'Background task done: inbox. inbox (old)');
INSERT INTO "notices" VALUES(5,'flow-event:01b8dafc-a280-7002-85a8-bc4733d14ab7:01b8dafc-a280-7002-85a8-bc4733d14ab7:1893459600000:running','started','01b8dafc-a280-7002-85a8-bc4733d14ab7','refused','session','{"channel": "down", "to": "Room", "account_id": null, "thread_id": null}','running','down',1893459607000,3,NULL,'Background task started: refused.');
INSERT INTO "notices" VALUES(6,'flow-terminal:01b8dafc-a280-7002-85a8-bc4733d14ab7:01b8dafc-a280-7002-85a8-bc4733d14ab7:succeeded:default','terminal','01b8dafc-a280-7002-85a8-bc4733d14ab7','refused','session','{"channel": "down", "to": "Room", "account_id": null, "thread_id": null}','succeeded','down',0,0,NULL,'Background task done: refused. refused (old)');
INSERT INTO "notices" VALUES(8,'flow-terminal:01b8dafc-a280-7003-b762-0ea533d156c8:01b8dafc-a280-7003-b762-0ea533d156c8:succeeded:default','terminal','01b8dafc-a280-7003-b762-0ea533d156c8','given up','session','{"channel": "gone", "to": "1", "account_id": null, "thread_id": null}','succeeded',NULL,NULL,0,NULL,'Background task done: given up. given up (old)');
INSERT INTO "notices" VALUES(9,'flow-terminal:01b8dafc-a280-7004-8cd5-fac833d16269:01b8dafc-a280-7004-8cd5-fac833d16269:succeeded:default','terminal','01b8dafc-a280-7004-8cd5-fac833d16269','in flight','session','{"channel": "slow", "to": "1", "account_id": null, "thread_id": null}','succeeded','slow',0,0,'01b8dac5-b400-7000-9b3d-2eb233d120fe','Background task done: in flight. in flight (old)');
CREATE TABLE processes (
    marker TEXT NOT NULL PRIMARY KEY,
    host_id TEXT NOT NULL REFERENCES hosts ON DELETE CASCADE,
    task_id TEXT NOT NULL,
    pid INTEGER,
    birth TEXT
) STRICT;
CREATE TABLE settings (only INTEGER PRIMARY KEY CHECK (only = 1), value TEXT NOT NULL) STRICT;
INSERT INTO "settings" VALUES(1,'{"settlement_grace": 60.0, "kill_grace": 5.0, "session_slots": null, "max_crashes": 5, "max_interruption": 86400.0, "send_timeout": 30.0, "send_attempts": 30, "send_backoff": 1.0, "max_send_backoff": 300.0, "sweep_interval": 60.0, "gone_grace": 300.0, "silence_grace": 1800.0, "hook_timeout": 5.0, "retention": 604800.0, "lost_retention": 86400.0, "notice_retention": 2592000.0, "stale_queued": 600.0, "stale_running": 1800.0, "stale_cancel": 300.0, "recent": 300.0, "busy_timeout": 30.0}');
CREATE TABLE signals (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    task_id TEXT NOT NULL REFERENCES tasks (task_id) ON DELETE CASCADE,
    name TEXT NOT NULL,
    sent_at INTEGER NOT NULL,
    -- The name that it had until the wait that it was for was cancelled.
    former_name TEXT,
    value TEXT NOT NULL
) STRICT;
CREATE TABLE tallies (
    status TEXT NOT NULL,
    runtime TEXT NOT NULL,
    tasks INTEGER NOT NULL,
    PRIMARY KEY (status, runtime)
) STRICT, WITHOUT ROWID;
INSERT INTO "tallies" VALUES('queued','acp',1);
INSERT INTO "tallies" VALUES('queued','subagent',2);
INSERT INTO "tallies" VALUES('running','acp',1);
INSERT INTO "tallies" VALUES('running','cron',0);
INSERT INTO "tallies" VALUES('running','subagent',1);
INSERT INTO "tallies" VALUES('succeeded','cron',2);
INSERT INTO "tallies" VALUES('succeeded','subagent',5);
CREATE TABLE tasks (
    seq INTEGER PRIMARY KEY,
    task_id TEXT NOT NULL UNIQUE,
    runtime TEXT NOT NULL CHECK (
        runtime = 'subagent' OR runtime = 'acp' OR runtime = 'cli' OR runtime = 'cron'),
    task_kind TEXT,
    source_id TEXT,
    requester_session_key TEXT NOT NULL,
    owner_key TEXT NOT NULL,
    scope_kind TEXT NOT NULL CHECK (
        scope_kind = 'session' AND owner_key != '' OR scope_kind = 'system'),
    child_session_key TEXT,
    parent_flow_id TEXT,
    parent_task_id TEXT,
    agent_id TEXT,
    requester_agent_id TEXT,
    run_id TEXT,
    label TEXT,
    task TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'queued' CHECK (
        status = 'running' OR status = 'succeeded' OR status = 'queued' OR status = 'failed'
        OR status = 'timed_out' OR status = 'cancelled' OR status = 'lost'),
    delivery_status TEXT NOT NULL DEFAULT 'pending' CHECK (
        delivery_status = 'pending' OR delivery_status = 'session_queued'
        OR delivery_status = 'delivered' OR delivery_status = 'failed'
        OR delivery_status = 'parent_missing' OR delivery_status = 'not_applicable'),
    notify_policy TEXT NOT NULL CHECK (
        notify_policy = 'done_only' OR notify_policy = 'silent'
        OR notify_policy = 'state_changes'),
    created_at INTEGER NOT NULL,
    started_at INTEGER,
    ended_at INTEGER,
    last_event_at INTEGER,
    cleanup_after INTEGER,
    error TEXT,
    progress_summary TEXT,
    terminal_outcome TEXT CHECK (terminal_outcome = 'succeeded' OR terminal_outcome = 'blocked'),
    requester_origin TEXT,
    last_notified_event_at INTEGER,
    definition TEXT,
    lane TEXT CHECK ((lane IS NULL) = (definition IS NULL)),
    priority INTEGER NOT NULL DEFAULT 0,
    key TEXT,
    exclusive TEXT,
    resume INTEGER NOT NULL DEFAULT 0,
    timeout REAL,
    ack_timeout REAL,
    remote INTEGER NOT NULL DEFAULT 0,
    trace TEXT,
    revision INTEGER NOT NULL DEFAULT 0,
    attempt INTEGER NOT NULL DEFAULT 1,
    waiting_on TEXT CHECK (
        waiting_on IS NULL OR waiting_on = 'lane' OR waiting_on = 'backoff'
        OR waiting_on = 'sleep' OR waiting_on = 'signal' OR waiting_on = 'children'),
    waiting_for TEXT,
    wake_at INTEGER,
    cancel_requested_at INTEGER,
    cancel_reason TEXT,
    cancel_refusal TEXT,
    stop_unconfirmed INTEGER NOT NULL DEFAULT 0,
    verdict TEXT,
    holder TEXT REFERENCES hosts CHECK (holder IS NULL OR status = 'running'),
    queued_by TEXT,
    run_at INTEGER,
    time_used INTEGER NOT NULL DEFAULT 0,
    interrupted_at INTEGER,
    failures INTEGER NOT NULL DEFAULT 0,
    crashes INTEGER NOT NULL DEFAULT 0,
    signals INTEGER NOT NULL DEFAULT 0,
    reports INTEGER NOT NULL DEFAULT 0,
    attached INTEGER NOT NULL DEFAULT 0,
    open_children INTEGER NOT NULL DEFAULT 0 CHECK (open_children >= 0),
    heads_flow INTEGER NOT NULL DEFAULT 0,
    backed INTEGER NOT NULL DEFAULT 0,
    gone_at INTEGER,
    unreceived INTEGER NOT NULL DEFAULT 0,
    -- Last, because it can be long, and SQLite reads through a row to reach a column.
    terminal_summary TEXT
) STRICT;
INSERT INTO "tasks" VALUES(1,'01b8dafc-a280-7000-b50b-1ef8df745679','cron',NULL,'hourly','s','s','session',NULL,NULL,NULL,NULL,NULL,'cron:hourly:1893459600000','hourly','errand','succeeded','pending','silent',1893459600000,1893459600000,1893459600000,1893459600000,1894064400000,NULL,NULL,NULL,NULL,NULL,'errand','default',0,NULL,'cron:hourly',1,NULL,NULL,0,NULL,2,1,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,1893459600000,0,NULL,0,0,0,0,0,0,0,0,NULL,0,'s (old)');
INSERT INTO "tasks" VALUES(2,'01b8dafc-a280-7001-bd4e-ce4bdf746009','cron',NULL,'hourly','t','t','session',NULL,NULL,NULL,NULL,NULL,'cron:hourly:1893459600000','hourly','errand','succeeded','pending','silent',1893459600000,1893459600000,1893459600000,1893459600000,1894064400000,NULL,NULL,NULL,NULL,NULL,'errand','default',0,NULL,'cron:hourly',1,NULL,NULL,0,NULL,2,1,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,1893459600000,0,NULL,0,0,0,0,0,0,0,0,NULL,0,'t (old)');
INSERT INTO "tasks" VALUES(3,'01b8dafc-a280-7000-93d1-7ef333d14194','subagent',NULL,NULL,'inbox','inbox','session',NULL,'01b8dafc-a280-7000-93d1-7ef333d14194',NULL,NULL,NULL,NULL,'inbox','errand','succeeded','session_queued','state_changes',1893459600000,1893459600000,1893459600000,1893459600000,1894064400000,NULL,NULL,NULL,NULL,1893459600000,'errand','default',0,NULL,NULL,1,NULL,NULL,0,NULL,2,1,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,1893459600000,0,NULL,0,0,0,0,0,0,1,0,NULL,1,'inbox (old)');
INSERT INTO "tasks" VALUES(4,'01b8dafc-a280-7001-beef-5cda33d147d3','subagent',NULL,NULL,'delivered','delivered','session',NULL,'01b8dafc-a280-7001-beef-5cda33d147d3',NULL,NULL,NULL,NULL,'delivered','errand','succeeded','delivered','state_changes',1893459600000,1893459600000,1893459600000,1893459600000,1894064400000,NULL,NULL,NULL,'{"channel": "up", "to": "Room", "account_id": null, "thread_id": null}',1893459600000,'errand','default',0,NULL,NULL,1,NULL,NULL,0,NULL,3,1,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,1893459600000,0,NULL,0,0,0,0,0,0,1,0,NULL,0,'delivered (old)');
INSERT INTO "tasks" VALUES(5,'01b8dafc-a280-7002-85a8-bc4733d14ab7','subagent',NULL,NULL,'refused','refused','session',NULL,'01b8dafc-a280-7002-85a8-bc4733d14ab7',NULL,NULL,NULL,NULL,'refused','errand','succeeded','pending','state_changes',1893459600000,1893459600000,1893459600000,1893459600000,1894064400000,NULL,NULL,NULL,'{"channel": "down", "to": "Room", "account_id": null, "thread_id": null}',1893459600000,'errand','default',0,NULL,NULL,1,NULL,NULL,0,NULL,2,1,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,1893459600000,0,NULL,0,0,0,0,0,0,1,0,NULL,1,'refused (old)');
INSERT INTO "tasks" VALUES(6,'01b8dafc-a280-7003-b762-0ea533d156c8','subagent',NULL,NULL,'given up','given up','session',NULL,'01b8dafc-a280-7003-b762-0ea533d156c8',NULL,NULL,NULL,NULL,'given up','errand','succeeded','failed','done_only',1893459600000,1893459600000,1893459600000,1893459600000,1894064400000,NULL,NULL,NULL,'{"channel": "gone", "to": "1", "account_id": null, "thread_id": null}',NULL,'errand','default',0,NULL,NULL,1,NULL,NULL,0,NULL,3,1,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,1893459600000,0,NULL,0,0,0,0,0,0,1,0,NULL,1,'given up (old)');
INSERT INTO "tasks" VALUES(7,'01b8dafc-a280-7004-8cd5-fac833d16269','subagent',NULL,NULL,'in flight','in flight','session',NULL,'01b8dafc-a280-7004-8cd5-fac833d16269',NULL,NULL,NULL,NULL,'in flight','errand','succeeded','pending','done_only',1893459600000,1893459600000,1893459600000,1893459600000,1894064400000,NULL,NULL,NULL,'{"channel": "slow", "to": "1", "account_id": null, "thread_id": null}',NULL,'errand','default',0,NULL,NULL,1,NULL,NULL,0,NULL,2,1,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,1893459600000,0,NULL,0,0,0,0,0,0,1,0,NULL,1,'in flight (old)');
INSERT INTO "tasks" VALUES(8,'01b8dafc-a280-7006-8e8b-f24933d17620','acp',NULL,NULL,'r','r','session',NULL,'01b8dafc-a280-7006-8e8b-f24933d17620',NULL,NULL,NULL,'queued',NULL,'Review','queued','pending','done_only',1893459600000,NULL,NULL,1893459600000,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,0,NULL,NULL,0,NULL,0,1,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,0,NULL,0,0,0,0,0,0,1,0,NULL,0,NULL);
INSERT INTO "tasks" VALUES(9,'01b8dafc-a280-7007-bf8b-08fa33d178e9','acp',NULL,NULL,'r','r','session',NULL,'01b8dafc-a280-7005-aa45-f11d33d16db0',NULL,NULL,NULL,'running',NULL,'Review','running','pending','done_only',1893459600000,1893459600000,NULL,1893459600000,NULL,NULL,'half way',NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,0,NULL,NULL,0,NULL,1,1,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,0,NULL,0,0,0,1,0,0,0,0,NULL,0,NULL);
INSERT INTO "tasks" VALUES(10,'01b8dafc-a280-7008-ac70-97dd33d17f6c','subagent',NULL,NULL,'q','q','session',NULL,'01b8dafc-a280-7008-ac70-97dd33d17f6c',NULL,NULL,NULL,NULL,'endless','endless','running','pending','done_only',1893459600000,1893459600000,NULL,1893459600000,NULL,NULL,NULL,NULL,NULL,NULL,'endless','narrow',0,NULL,NULL,0,NULL,NULL,0,NULL,1,1,NULL,NULL,NULL,NULL,NULL,NULL,0,NULL,'01b8dac5-b400-7000-9b3d-2eb233d120fe',NULL,1893459600000,0,NULL,0,0,0,0,0,0,1,0,NULL,0,NULL);
INSERT INTO "tasks" VALUES(11,'01b8dafc-a280-7009-b784-32f633d1891f','subagent',NULL,NULL,'q','q','session',NULL,'01b8dafc-a280-7009-b784-32f633d1891f',NULL,NULL,NULL,NULL,'keyed','errand','queued','pending','done_only',1893459600000,NULL,NULL,1893459600000,NULL,NULL,NULL,NULL,NULL,NULL,'errand','narrow',0,'k',NULL,1,NULL,NULL,0,NULL,0,1,'lane',NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,'01b8dac5-b400-7000-9b3d-2eb233d120fe',NULL,0,NULL,0,0,0,0,0,0,1,0,NULL,0,NULL);
INSERT INTO "tasks" VALUES(12,'01b8dafc-a280-700a-aaa9-5dd533d1915f','subagent',NULL,NULL,'q','q','session',NULL,'01b8dafc-a280-700a-aaa9-5dd533d1915f',NULL,NULL,NULL,NULL,'urgent','errand','queued','pending','done_only',1893459600000,NULL,NULL,1893459600000,NULL,NULL,NULL,NULL,NULL,NULL,'errand','narrow',1,NULL,NULL,1,NULL,NULL,0,NULL,0,1,'lane',NULL,NULL,NULL,NULL,NULL,0,NULL,NULL,'01b8dac5-b400-7000-9b3d-2eb233d120fe',NULL,0,NULL,0,0,0,0,0,0,1,0,NULL,0,NULL);
CREATE INDEX tasks_by_age ON tasks (created_at);
CREATE INDEX tasks_by_owner ON tasks (owner_key, created_at);
CREATE INDEX tasks_by_short_id ON tasks (substr(task_id, -8));
CREATE INDEX tasks_by_status ON tasks (status, created_at) WHERE status != 'succeeded';
CREATE INDEX tasks_by_expiry ON tasks (unreceived, cleanup_after) WHERE cleanup_after IS NOT NULL;
CREATE INDEX tasks_by_end ON tasks (status, ended_at) WHERE cleanup_after IS NOT NULL;
CREATE INDEX tasks_by_holder ON tasks (holder) WHERE holder IS NOT NULL;
CREATE INDEX tasks_by_run ON tasks (run_id) WHERE run_id IS NOT NULL;
CREATE INDEX tasks_by_child_session ON tasks (child_session_key, created_at)
    WHERE child_session_key IS NOT NULL;
CREATE INDEX tasks_by_parent ON tasks (parent_task_id) WHERE parent_task_id IS NOT NULL;
CREATE INDEX tasks_by_flow ON tasks (parent_flow_id, status) WHERE parent_flow_id != task_id;
CREATE UNIQUE INDEX tasks_by_key ON tasks (owner_key, scope_kind, key) WHERE key IS NOT NULL;
CREATE UNIQUE INDEX tasks_exclusive ON tasks (owner_key, scope_kind, exclusive)
    WHERE exclusive IS NOT NULL AND ended_at IS NULL;
CREATE INDEX tasks_ready ON tasks (lane, priority DESC)
    WHERE waiting_on = 'lane' AND holder IS NULL;
CREATE INDEX tasks_ready_by_owner ON tasks (lane, scope_kind, owner_key, priority DESC)
    WHERE waiting_on = 'lane' AND holder IS NULL;
CREATE INDEX tasks_by_alarm ON tasks (wake_at) WHERE wake_at IS NOT NULL AND holder IS NULL;
CREATE INDEX tasks_reported ON tasks (seq)
    WHERE (definition IS NULL OR remote) AND (status = 'queued' OR status = 'running');
CREATE INDEX tasks_irregular ON tasks (created_at)
    WHERE delivery_status = 'failed' OR stop_unconfirmed
    OR cleanup_after IS NULL AND status != 'queued' AND status != 'running';
CREATE INDEX history_by_task ON history (task_id);
CREATE INDEX signals_by_task ON signals (task_id, name);
CREATE INDEX notices_by_task ON notices (task_id);
CREATE INDEX notices_by_session ON notices (session_key, scope_kind);
CREATE INDEX notices_due ON notices (channel, due_at) WHERE due_at IS NOT NULL AND holder IS NULL;
CREATE INDEX notices_by_holder ON notices (holder) WHERE holder IS NOT NULL;
CREATE INDEX flows_by_owner ON flows (owner_key, created_at);
CREATE INDEX flows_by_short_id ON flows (substr(flow_id, -8));
CREATE INDEX flows_by_status ON flows (status, coalesce(ended_at, updated_at));
CREATE INDEX jobs_due ON jobs (next_at);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('history',30);
INSERT INTO "sqlite_sequence" VALUES('notices',9);
COMMIT;
