"""The ledger's format, as the migrations that build it.

A ledger's ``user_version`` counts the migrations that it has had. A released migration is
never edited: a change of format is a new one at the end.
"""

import contextlib
import functools
import hashlib
import json
import uuid
from collections.abc import Callable, Mapping, Sequence

import apsw

APPLICATION_ID = int.from_bytes(b"crch")

# The checks spell out OR, because SQLite builds a table for every IN in every row that it checks.
# Most indexes are partial, so that a plain task pays for few of them.
_V1 = """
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

-- So that a summary costs the same however large the ledger is.
CREATE TABLE tallies (
    status TEXT NOT NULL,
    runtime TEXT NOT NULL,
    tasks INTEGER NOT NULL,
    PRIMARY KEY (status, runtime)
) STRICT, WITHOUT ROWID;

-- AUTOINCREMENT, here and for notices: seq is a reader's cursor, and must never be reused.
CREATE TABLE history (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    task_id TEXT NOT NULL REFERENCES tasks (task_id) ON DELETE CASCADE,
    at INTEGER NOT NULL,
    kind TEXT NOT NULL,
    status TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    detail TEXT
) STRICT;
CREATE INDEX history_by_task ON history (task_id);

-- A task's JSON values: its arguments, what it will replay, and its result.
CREATE TABLE journal (
    task_id TEXT NOT NULL REFERENCES tasks (task_id) ON DELETE CASCADE,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    occurrence INTEGER NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (task_id, kind, name, occurrence)
) STRICT;

CREATE TABLE signals (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    task_id TEXT NOT NULL REFERENCES tasks (task_id) ON DELETE CASCADE,
    name TEXT NOT NULL,
    sent_at INTEGER NOT NULL,
    -- The name that it had until the wait that it was for was cancelled.
    former_name TEXT,
    value TEXT NOT NULL
) STRICT;
CREATE INDEX signals_by_task ON signals (task_id, name);

-- Notices that nobody has received yet. One with no channel is in its session's inbox.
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
CREATE INDEX notices_by_task ON notices (task_id);
CREATE INDEX notices_by_session ON notices (session_key, scope_kind);
CREATE INDEX notices_due ON notices (channel, due_at) WHERE due_at IS NOT NULL AND holder IS NULL;
CREATE INDEX notices_by_holder ON notices (holder) WHERE holder IS NOT NULL;

-- Managed flows. A one-task flow has no row: it is derived from its task.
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
CREATE INDEX flows_by_owner ON flows (owner_key, created_at);
CREATE INDEX flows_by_short_id ON flows (substr(flow_id, -8));
CREATE INDEX flows_by_status ON flows (status, coalesce(ended_at, updated_at));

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
CREATE INDEX jobs_due ON jobs (next_at);

-- The tasks and flows that have come from OpenClaw, so that a pruned one is not imported again.
CREATE TABLE imported (
    kind TEXT NOT NULL,
    id TEXT NOT NULL,
    PRIMARY KEY (kind, id)
) STRICT, WITHOUT ROWID;

-- Hosts that are open, or that died and have yet to be cleared up after.
CREATE TABLE hosts (
    host_id TEXT NOT NULL PRIMARY KEY,
    pid INTEGER NOT NULL,
    birth TEXT,
    seen_at INTEGER NOT NULL,
    definitions TEXT NOT NULL,
    lanes TEXT NOT NULL,
    backings TEXT NOT NULL
) STRICT;

-- The `Settings` of the latest host, as JSON, for tools that have none of their own.
CREATE TABLE settings (only INTEGER PRIMARY KEY CHECK (only = 1), value TEXT NOT NULL) STRICT;

CREATE TABLE processes (
    marker TEXT NOT NULL PRIMARY KEY,
    host_id TEXT NOT NULL REFERENCES hosts ON DELETE CASCADE,
    task_id TEXT NOT NULL,
    pid INTEGER,
    birth TEXT
) STRICT;
"""

_V2 = """
-- Two checks take more words. That changes no row, so SQLite's manual allows it to be done in
-- place, and the next ALTER makes every connection read the schema again.
PRAGMA writable_schema = ON;
UPDATE sqlite_schema SET sql = replace(replace(sql,
    'delivery_status = ''not_applicable''',
    'delivery_status = ''not_applicable'' OR delivery_status = ''dismissed'''),
    'waiting_on = ''children''',
    'waiting_on = ''children'' OR waiting_on = ''budget'' OR waiting_on = ''rate''
        OR waiting_on = ''pause'' OR waiting_on = ''start''')
WHERE name = 'tasks';
PRAGMA writable_schema = RESET;

-- A reason of format 1 may quote a secret, so only the exception's type is kept of it.
ALTER TABLE tasks ADD COLUMN reason TEXT;
UPDATE tasks SET reason = substr(error, 1, instr(error || ':', ':') - 1)
WHERE status = 'failed' AND task_id IN (SELECT task_id FROM journal WHERE kind = 'reason')
    OR ended_at IS NULL AND failures AND error NOT GLOB 'Timed out *';
DELETE FROM journal WHERE kind = 'reason';

ALTER TABLE tasks ADD COLUMN retry_of TEXT;
ALTER TABLE tasks ADD COLUMN retried_as TEXT;
ALTER TABLE tasks ADD COLUMN unreadable TEXT;
ALTER TABLE tasks ADD COLUMN refused_by TEXT;
ALTER TABLE tasks ADD COLUMN claims INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD COLUMN has_waits INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD COLUMN unloadable INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD COLUMN was_parked INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD COLUMN cleans_up INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD COLUMN expires_at INTEGER;
CREATE INDEX tasks_by_timeout ON tasks (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX tasks_unloaded ON tasks (definition, lane)
    WHERE holder IS NULL AND status = 'running' AND waiting_on != 'lane'
    AND verdict IS NULL AND NOT remote;
-- A queue is ordered first by whatever decides which hosts can start a task.
DROP INDEX tasks_ready;
DROP INDEX tasks_ready_by_owner;
CREATE INDEX tasks_ready ON tasks (lane, definition, coalesce(refused_by, ''), priority DESC)
    WHERE waiting_on = 'lane' AND holder IS NULL;
CREATE INDEX tasks_ready_by_owner
    ON tasks (lane, scope_kind, owner_key, definition, coalesce(refused_by, ''), priority DESC)
    WHERE waiting_on = 'lane' AND holder IS NULL;
CREATE INDEX tasks_ready_by_queuer
    ON tasks (lane, coalesce(queued_by, ''), definition, coalesce(refused_by, ''), priority DESC)
    WHERE waiting_on = 'lane' AND holder IS NULL;
CREATE INDEX tasks_ready_not_parked
    ON tasks (lane, definition, coalesce(refused_by, ''), priority DESC)
    WHERE waiting_on = 'lane' AND holder IS NULL AND NOT was_parked;
CREATE INDEX tasks_ready_by_parent
    ON tasks (lane, parent_task_id, definition, coalesce(refused_by, ''), priority DESC)
    WHERE waiting_on = 'lane' AND holder IS NULL AND attached;
CREATE INDEX tasks_between_generations ON tasks (parent_task_id) WHERE attached AND open_children;
CREATE INDEX tasks_declined ON tasks (lane, refused_by)
    WHERE waiting_on = 'lane' AND holder IS NULL AND refused_by IS NOT NULL;
UPDATE tasks SET retried_as = history.detail FROM history
WHERE history.kind = 'retried' AND history.task_id = tasks.task_id;
UPDATE tasks SET retry_of = old.task_id FROM tasks AS old WHERE old.retried_as = tasks.task_id;
UPDATE tasks SET was_parked = TRUE WHERE ended_at IS NULL AND resume AND 'waiting' = (
    SELECT kind FROM history WHERE task_id = tasks.task_id AND kind IN (
        'waiting', 'continued', 'progress', 'retrying', 'step', 'child', 'sleep', 'answer')
    ORDER BY seq DESC LIMIT 1);

-- A key names one task, or else all the debounced tasks that take turns under it.
ALTER TABLE tasks ADD COLUMN start_at INTEGER;
ALTER TABLE tasks ADD COLUMN debounce REAL;
DROP INDEX tasks_by_key;
CREATE UNIQUE INDEX tasks_by_key
    ON tasks (owner_key, scope_kind, key, iif(debounce IS NULL, '', task_id)) WHERE key IS NOT NULL;
CREATE INDEX tasks_debounced ON tasks (owner_key, scope_kind, key)
    WHERE debounce IS NOT NULL AND ended_at IS NULL;
CREATE INDEX tasks_backing_off ON tasks (queued_by) WHERE waiting_on = 'backoff' AND holder IS NULL;

-- The journal: one row for each step, sleep, wait and child that a body has asked for.
CREATE TABLE entries (
    task_id TEXT NOT NULL REFERENCES tasks (task_id) ON DELETE CASCADE,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    occurrence INTEGER NOT NULL,
    status TEXT NOT NULL,
    digest TEXT,
    position INTEGER,
    error TEXT,
    tries INTEGER NOT NULL DEFAULT 1,
    started_at INTEGER,
    ended_at INTEGER,
    lead REAL NOT NULL DEFAULT 0,
    time_left TEXT,
    value TEXT,
    PRIMARY KEY (task_id, kind, name, occurrence)
) STRICT;
CREATE INDEX entries_by_child ON entries (value) WHERE kind = 'child';

CREATE TABLE waits (
    seq INTEGER PRIMARY KEY,
    wait_id TEXT NOT NULL UNIQUE,
    task_id TEXT NOT NULL REFERENCES tasks (task_id) ON DELETE CASCADE,
    kind TEXT NOT NULL,
    name TEXT,
    -- What ends it: a signal's name in lower case, a task's id, or any child of a task.
    address TEXT,
    state TEXT NOT NULL DEFAULT 'open' CHECK (state = 'open' OR state = 'over' OR state = 'closed'),
    answered INTEGER NOT NULL DEFAULT 0,
    created_at INTEGER NOT NULL,
    deadline INTEGER,
    prompt TEXT,
    schema TEXT,
    -- For a step that waits for a budget or a rate, its place among the others that do.
    turn INTEGER,
    session TEXT,
    need TEXT
) STRICT;
CREATE INDEX waits_in_turn ON waits (kind, address, turn) WHERE state = 'open' AND turn IS NOT NULL;
CREATE INDEX waits_by_session ON waits (address, session, turn)
    WHERE state = 'open' AND session IS NOT NULL;
CREATE INDEX waits_by_task ON waits (task_id, state);
CREATE INDEX waits_by_address ON waits (address, task_id, state) WHERE address IS NOT NULL;
CREATE INDEX waits_by_short_id ON waits (substr(wait_id, -8)) WHERE kind = 'signal';
CREATE INDEX waits_asking ON waits (seq) WHERE kind = 'signal' AND state = 'open';
CREATE INDEX waits_prompted ON waits (seq) WHERE prompt IS NOT NULL AND state = 'open';
-- For operators to read: the slots of each of a host's lanes, but for the remote ones.
ALTER TABLE hosts ADD COLUMN slots TEXT NOT NULL DEFAULT '{}';
CREATE INDEX tasks_blocked ON tasks (created_at) WHERE terminal_outcome = 'blocked';

CREATE TABLE signal_keys (
    task_id TEXT NOT NULL REFERENCES tasks (task_id) ON DELETE CASCADE,
    key TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    PRIMARY KEY (task_id, key)
) STRICT, WITHOUT ROWID;
CREATE INDEX signal_keys_by_key ON signal_keys (key);

ALTER TABLE tasks ADD COLUMN paused_at INTEGER;
ALTER TABLE tasks ADD COLUMN pause_root INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD COLUMN budget TEXT;
ALTER TABLE tasks ADD COLUMN budgeted INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD COLUMN has_reserved INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD COLUMN first_try TEXT;
CREATE INDEX tasks_by_first_try ON tasks (first_try) WHERE first_try IS NOT NULL;

-- Amounts are JSON objects, from each unit to a whole number of 10^-18 of it.
CREATE TABLE accounts (
    account_id TEXT NOT NULL PRIMARY KEY,
    parent TEXT,
    spent TEXT,
    reserved TEXT,
    budget TEXT,
    highest TEXT,
    told INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
CREATE INDEX accounts_by_parent ON accounts (parent);
CREATE TABLE charges (
    account_id TEXT NOT NULL,
    charge_id TEXT NOT NULL,
    step TEXT,
    amounts TEXT NOT NULL,
    PRIMARY KEY (account_id, charge_id)
) STRICT, WITHOUT ROWID;
CREATE TABLE reservations (
    task_id TEXT NOT NULL,
    reservation_id TEXT NOT NULL,
    amounts TEXT NOT NULL,
    PRIMARY KEY (task_id, reservation_id)
) STRICT, WITHOUT ROWID;

CREATE TABLE rates (
    name TEXT NOT NULL PRIMARY KEY,
    count INTEGER NOT NULL,
    per INTEGER NOT NULL,
    taken INTEGER NOT NULL,
    turn INTEGER NOT NULL,
    held_until INTEGER NOT NULL,
    due_at INTEGER
) STRICT, WITHOUT ROWID;
CREATE TABLE rate_starts (
    rate TEXT NOT NULL,
    at INTEGER NOT NULL,
    start_id TEXT NOT NULL,
    kept_for TEXT,
    PRIMARY KEY (rate, at, start_id)
) STRICT, WITHOUT ROWID;
CREATE INDEX rate_starts_kept ON rate_starts (kept_for) WHERE kept_for IS NOT NULL;

-- A row has one chunk on each line, and the cursor of its last. Hosts follow seq.
CREATE TABLE chunks (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    task_id TEXT NOT NULL REFERENCES tasks (task_id) ON DELETE CASCADE,
    cursor INTEGER NOT NULL,
    step TEXT,
    restart INTEGER NOT NULL,
    lines TEXT NOT NULL
) STRICT;
CREATE UNIQUE INDEX chunks_by_task ON chunks (task_id, cursor);

-- What a commit has left to be done to files: directories to delete, and rewrites of the ledger.
CREATE TABLE discarded (name TEXT NOT NULL PRIMARY KEY) STRICT, WITHOUT ROWID;
CREATE TABLE rewrites_due (seq INTEGER PRIMARY KEY AUTOINCREMENT) STRICT;

-- What clients need in order to spawn by name. Only a visitor's rows name their host.
CREATE TABLE definitions (
    name TEXT NOT NULL,
    runtime TEXT NOT NULL,
    resume INTEGER NOT NULL,
    timeout REAL,
    lane TEXT NOT NULL,
    schema TEXT,
    host_id TEXT REFERENCES hosts ON DELETE CASCADE
) STRICT;
CREATE UNIQUE INDEX definitions_by_name ON definitions (name, coalesce(host_id, ''));
ALTER TABLE tasks ADD COLUMN defaults_due TEXT;
CREATE INDEX tasks_with_defaults_due ON tasks (seq) WHERE defaults_due IS NOT NULL;

ALTER TABLE tasks ADD COLUMN execution_owner_json TEXT;
ALTER TABLE tasks ADD COLUMN tool_use_count INTEGER;
ALTER TABLE tasks ADD COLUMN last_tool_name TEXT;
ALTER TABLE tasks ADD COLUMN detail_json TEXT;

ALTER TABLE jobs ADD COLUMN paused INTEGER NOT NULL DEFAULT 0;
CREATE INDEX jobs_by_id ON jobs (job_id);
-- Its last run, while that is active and so holds up the next. The timer then passes over the job.
ALTER TABLE jobs ADD COLUMN held_by TEXT;
CREATE INDEX jobs_held ON jobs (held_by, next_at);
-- Sessions whose cron jobs have one id share their run ids too.
DROP INDEX tasks_by_run;
CREATE INDEX tasks_by_run ON tasks (run_id, owner_key) WHERE run_id IS NOT NULL;

CREATE INDEX flows_by_age ON flows (created_at);

-- The lanes that each host counts over all hosts, and the tasks that it would start next in them.
CREATE TABLE shared_lanes (
    host_id TEXT NOT NULL REFERENCES hosts ON DELETE CASCADE,
    lane TEXT NOT NULL,
    slots INTEGER NOT NULL,
    PRIMARY KEY (host_id, lane)
) STRICT, WITHOUT ROWID;
CREATE TABLE bids (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    host_id TEXT NOT NULL REFERENCES hosts ON DELETE CASCADE,
    task_id TEXT NOT NULL,
    lane TEXT NOT NULL,
    UNIQUE (host_id, task_id)
) STRICT;

-- When a host that can run tasks was last seen, and for how long in all there has been none.
CREATE TABLE uptime (seen_at INTEGER NOT NULL, down INTEGER NOT NULL) STRICT;
INSERT INTO uptime VALUES (0, 0);

-- The questions of ended tasks are here just for their prompts, and are deleted below.
INSERT INTO waits (wait_id, task_id, kind, name, address, created_at, deadline, prompt, schema)
SELECT wait_id(task_id, value ->> 'id'), task_id, 'signal', value ->> 'name', name,
    coalesce(last_event_at, created_at), value ->> 'deadline', value ->> 'prompt',
    json_object('kinds', value -> 'kinds', 'schema', json_object('type', value -> 'kinds'))
FROM journal CROSS JOIN tasks USING (task_id) WHERE kind = 'question' ORDER BY journal.rowid;

-- Entries of format 1 have no digest. Their negative positions keep an order but bind no replay.
INSERT INTO entries (task_id, kind, name, occurrence, status, position, value)
SELECT task_id, iif(kind = 'answer', 'signal', kind), name, occurrence,
    iif(kind = 'answer' AND value = '[]', 'failed', 'succeeded'), rowid - (1 << 62),
    CASE kind
        WHEN 'step' THEN value
        WHEN 'child' THEN value ->> '$'
        ELSE nullif(substr(value, 2, length(value) - 2), '')
    END
FROM journal WHERE kind IN ('step', 'child', 'answer') ORDER BY rowid;
-- Format 1 did not record the end of a sleep. One is over if the task was heard of after it.
INSERT INTO entries (task_id, kind, name, occurrence, status, position, value)
SELECT task_id, kind, name, occurrence, iif(over, 'succeeded', 'running'),
    iif(over, place - (1 << 62), NULL),
    json_object('id', wait_id(task_id, place), 'until', json(value))
FROM (
    SELECT journal.*, journal.rowid AS place, CAST(value AS INTEGER) <= last_event_at AS over
    FROM journal CROSS JOIN tasks USING (task_id) WHERE kind = 'sleep');
-- An open question has its prompt for a digest, so that its answer goes to no other words.
INSERT INTO entries (task_id, kind, name, occurrence, status, digest, value)
SELECT task_id, 'signal', name, occurrence, 'running',
    (SELECT '|' || digest(coalesce(prompt, '')) FROM waits WHERE wait_id = asked.id),
    json_object('id', id, 'until', json(value))
FROM (
    SELECT *, wait_id(task_id, question_id(name, occurrence)) AS id FROM journal
    WHERE kind = 'asked') AS asked
WHERE TRUE ON CONFLICT DO NOTHING;

-- A task whose retry has begun has had its failures forgotten already.
INSERT INTO entries (task_id, kind, name, occurrence, status, value)
SELECT task_id, 'plan', '', 0, 'pending', json_object('failures', failures) FROM tasks
WHERE ended_at IS NULL AND failures AND waiting_on IS NOT 'backoff';
-- One whose retry is yet to come asks again the question whose timeout ended it.
INSERT INTO entries (task_id, kind, name, occurrence, status, value)
SELECT task_id, 'plan', '', 0, 'pending', json_object('redo', json_array(max(position)))
FROM tasks CROSS JOIN entries USING (task_id)
WHERE (waiting_on = 'backoff' OR tasks.status = 'failed') AND tasks.error GLOB 'SignalTimeout:*'
    AND kind = 'signal' AND entries.status = 'failed'
GROUP BY task_id;

-- A sleep's entry is named for the steps that it is inside too, as in "chapter#1/nap".
INSERT INTO waits (wait_id, task_id, kind, name, created_at, deadline)
SELECT value ->> 'id', task_id, kind,
    iif(name GLOB '*#[0-9]*/*',
        substr(name, 1 + length(rtrim(name, replace(name, '/', '')))), name),
    coalesce(last_event_at, created_at), value ->> 'until'
FROM tasks CROSS JOIN entries USING (task_id)
WHERE was_parked AND kind = 'sleep' AND entries.status = 'running';
-- A wait for children shows only in the history, with the short id of the child if it was for one.
INSERT INTO waits (wait_id, task_id, kind, name, address, created_at)
SELECT wait_id(task_id, 'children'), task_id, 'children', name, task_id || '/children', at FROM (
    SELECT tasks.task_id, at, nullif(substr(detail, 10), '') AS name
    FROM tasks CROSS JOIN history ON history.seq = (
        SELECT max(seq) FROM history WHERE task_id = tasks.task_id AND kind = 'waiting')
    WHERE was_parked AND detail GLOB 'children*') AS parent
WHERE EXISTS (
    SELECT 1 FROM tasks WHERE parent_task_id = parent.task_id AND ended_at IS NULL
    AND task_id GLOB '*' || coalesce(name, ''));

DELETE FROM waits
WHERE (SELECT ended_at IS NOT NULL OR verdict IS NOT NULL FROM tasks WHERE task_id = waits.task_id);
UPDATE tasks SET has_waits = TRUE WHERE task_id IN (SELECT task_id FROM waits);
-- Earlier prompts were not kept. One closed question stands for them, so that an answer by name
-- which was meant for one of them is refused.
INSERT INTO waits (wait_id, task_id, kind, address, state, answered, created_at, prompt)
SELECT wait_id(task_id, address), task_id, 'signal', address, 'closed', TRUE, 0, '' FROM (
    SELECT DISTINCT task_id, casefold(detail) AS address FROM history
    WHERE kind = 'answer' AND task_id IN (SELECT task_id FROM waits)) AS earlier
WHERE EXISTS (
    SELECT 1 FROM waits
    WHERE address = earlier.address AND task_id = earlier.task_id AND prompt IS NOT NULL);

-- A signal for one question had that question's id for its name, with or without an S. If the
-- wait was cancelled, that became its former name, and a retry gave it back.
ALTER TABLE signals ADD COLUMN wait_id TEXT;
UPDATE signals SET wait_id = wait_id(task_id, substr(coalesce(former_name, name), 1, 17))
WHERE name GLOB 'Q*' OR former_name IS NOT NULL AND (
    SELECT waiting_on = 'backoff' OR ended_at IS NOT NULL FROM tasks
    WHERE task_id = signals.task_id);
UPDATE signals SET name = address FROM waits WHERE waits.wait_id = signals.wait_id;
UPDATE waits SET state = 'over', answered = TRUE WHERE wait_id IN (SELECT wait_id FROM signals);
ALTER TABLE signals DROP COLUMN former_name;
-- If false, only a wait with no prompt may take it.
ALTER TABLE signals ADD COLUMN may_answer INTEGER NOT NULL DEFAULT 1;
CREATE INDEX signals_by_wait ON signals (wait_id) WHERE wait_id IS NOT NULL;

-- A prompt's notice ends with the signal's name and the prompt. Those that are alike are paired
-- with their questions from the newest down, and one whose question is over is withdrawn.
ALTER TABLE notices ADD COLUMN question_id TEXT;
CREATE INDEX notices_by_question ON notices (question_id) WHERE question_id IS NOT NULL;
UPDATE notices SET question_id = pairs.wait_id FROM (
    SELECT max(seq) AS seq, max(wait_id) AS wait_id FROM (
        SELECT *, row_number() OVER (
            PARTITION BY task_id, words, seq IS NULL ORDER BY place DESC) AS rank
        FROM (
            SELECT task_id, seq AS place, seq, NULL AS wait_id, digest(rtrim(substr(
                text, instr(text, ' (task ' || substr(task_id, -8) || ', signal "') + 25))) AS words
            FROM notices WHERE kind = 'prompt'
            UNION ALL
            SELECT task_id, seq, NULL, wait_id, digest(rtrim(name || '"). ' || prompt))
            FROM waits WHERE state = 'open' AND prompt IS NOT NULL))
    GROUP BY task_id, words, rank) AS pairs
WHERE notices.seq = pairs.seq;
DELETE FROM notices WHERE kind = 'prompt' AND question_id IS NULL;

-- The queues of the outbox, which storage/outbox.py explains.
ALTER TABLE notices ADD COLUMN at INTEGER;
ALTER TABLE notices ADD COLUMN error TEXT;
ALTER TABLE notices ADD COLUMN recipient TEXT;
ALTER TABLE notices ADD COLUMN behind INTEGER NOT NULL DEFAULT 0;
DROP INDEX notices_due;
DROP INDEX notices_by_session;
CREATE INDEX notices_due ON notices (due_at) WHERE channel IS NULL AND due_at IS NOT NULL;
CREATE INDEX notices_by_session ON notices (session_key, scope_kind, channel);
CREATE INDEX notices_in_inbox ON notices (seq) WHERE channel IS NULL;
CREATE INDEX notices_outgoing ON notices (task_id) WHERE channel IS NOT NULL;
CREATE INDEX notices_by_recipient ON notices (channel, recipient, due_at)
    WHERE channel IS NOT NULL AND holder IS NULL AND NOT behind;
CREATE INDEX notices_undelivered ON notices (seq) WHERE due_at IS NOT NULL OR error IS NOT NULL;
CREATE INDEX notices_undelivered_by_session ON notices (session_key, scope_kind)
    WHERE due_at IS NOT NULL OR error IS NOT NULL;
CREATE TABLE recipients (
    channel TEXT NOT NULL,
    recipient TEXT NOT NULL,
    due_at INTEGER,
    held_until INTEGER,
    -- The errors with which it asked for a pause, and for no more notices at all.
    held_for TEXT,
    gone TEXT,
    ready_at INTEGER AS (coalesce(held_until, due_at)),
    PRIMARY KEY (channel, recipient)
) STRICT, WITHOUT ROWID;
CREATE INDEX recipients_ready ON recipients (channel, ready_at) WHERE ready_at IS NOT NULL;
CREATE TRIGGER notice_posted AFTER INSERT ON notices WHEN new.channel IS NOT NULL BEGIN
    UPDATE notices SET behind = EXISTS (
        SELECT 1 FROM notices WHERE task_id = new.task_id AND channel IS NOT NULL AND seq < new.seq)
    WHERE seq = new.seq;
END;
CREATE TRIGGER notice_removed AFTER DELETE ON notices
WHEN old.channel IS NOT NULL AND NOT old.behind BEGIN
    UPDATE notices SET behind = FALSE
    WHERE seq = (SELECT min(seq) FROM notices WHERE task_id = old.task_id AND channel IS NOT NULL);
END;
CREATE TRIGGER notice_freed AFTER UPDATE OF holder, behind, due_at ON notices
WHEN new.channel IS NOT NULL AND new.holder IS NULL AND NOT new.behind BEGIN
    INSERT INTO recipients (channel, recipient, due_at)
    VALUES (new.channel, new.recipient, new.due_at)
    ON CONFLICT DO UPDATE SET due_at = new.due_at WHERE due_at IS NULL OR due_at > new.due_at;
END;
UPDATE notices SET
    at = coalesce(
        iif(kind IN ('terminal', 'follow_up'), ended_at, NULL), last_event_at, created_at),
    error = iif(channel IS NULL AND delivery_status IN ('failed', 'parent_missing')
        AND kind = 'terminal', 'the task''s history says why', NULL),
    recipient = iif(channel IS NULL, NULL, digest(casefold(coalesce(origin ->> 'to', '')))),
    behind = channel IS NOT NULL AND EXISTS (
        SELECT 1 FROM notices AS ahead
        WHERE task_id = notices.task_id AND channel IS NOT NULL AND seq < notices.seq)
FROM tasks WHERE tasks.task_id = notices.task_id;

DELETE FROM journal WHERE kind NOT IN ('arguments', 'result', 'verdict');
INSERT INTO journal
SELECT task_id, 'progress', '', -history.seq, detail FROM tasks CROSS JOIN history USING (task_id)
WHERE ended_at IS NULL AND definition IS NOT NULL AND kind = 'progress' AND detail IS NOT NULL;
"""

MIGRATIONS: Sequence[str] = (_V1, _V2)


def migrate(db: apsw.Connection) -> None:
    """Bring the ledger up to date in one transaction, or leave it as it was."""
    for name, function in _FUNCTIONS.items():
        db.create_scalar_function(name, function, deterministic=True)
    # Within a transaction ``with db`` is a savepoint, which keeps updated pages in memory.
    with contextlib.nullcontext() if db.in_transaction else db:
        # Read under the write lock: another process may have got here first.
        done = db.pragma("user_version")
        for version, script in enumerate(MIGRATIONS[done:], start=done + 1):
            db.execute(script).fetchall()
            db.pragma("user_version", version)


@functools.cache
def blank_ledger() -> bytes:
    """The file of a new ledger. Building it is half the cost of a test that opens a host."""
    with contextlib.closing(apsw.Connection(":memory:")) as db:
        # A small commit touches a page of each index, and writes and syncs them whole.
        db.pragma("page_size", 2048)
        db.pragma("application_id", APPLICATION_ID)
        migrate(db)
        return db.serialize("main")


def format_1_wait_id(task_id: str, old_id: str | int) -> str:
    """The id of a wait that began in format 1, where an id was unique only within its task."""
    return str(uuid.UUID(bytes=hashlib.sha256(f"{task_id}:{old_id}".encode()).digest()[:16]))


def _format_1_question_id(name: str, occurrence: int) -> str:
    digest = hashlib.sha256(json.dumps(["answer", name, occurrence]).encode()).digest()
    return f"Q{int.from_bytes(digest[:8]) >> 1:016x}"


def _digest(text: str) -> str:
    from creche.model.values.digest import of_text  # slow to import, and seldom needed

    return of_text(text)


_FUNCTIONS: Mapping[str, Callable[..., str]] = {
    "casefold": str.casefold,
    "digest": _digest,
    "question_id": _format_1_question_id,
    "wait_id": format_1_wait_id,
}
