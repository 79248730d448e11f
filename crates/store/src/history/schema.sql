-- Times are milliseconds since the epoch, and processes go by their ids.

-- One row: when the writer last saw the host.
CREATE TABLE clock (seen INTEGER NOT NULL);
INSERT INTO clock VALUES (0);

-- last_seen is null while the process lives. body is the API's Process.
CREATE TABLE processes (
    id TEXT PRIMARY KEY,
    first_seen INTEGER NOT NULL,
    last_seen INTEGER,
    idle_since INTEGER,
    peak_bytes INTEGER NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX processes_by_end ON processes (last_seen);

-- A whole device has the process '', and a process's host RAM has the device -1.
CREATE TABLE series (key INTEGER PRIMARY KEY, process TEXT NOT NULL, device INTEGER NOT NULL, UNIQUE (process, device));

-- A tier has the points from kept_from on. It has been rolled up from the tier below as far as rolled_to.
CREATE TABLE tiers (tier INTEGER PRIMARY KEY, kept_from INTEGER NOT NULL, rolled_to INTEGER NOT NULL);
INSERT INTO tiers VALUES (0, 0, 0), (1, 0, 0), (2, 0, 0), (3, 0, 0);

-- Bytes. A point holds until the next one, and null is unknown.
CREATE TABLE points (
    tier INTEGER, series INTEGER, time INTEGER,
    total INTEGER, in_use INTEGER, cached INTEGER, stranded INTEGER, unclaimed INTEGER, context INTEGER,
    swapped INTEGER,
    PRIMARY KEY (tier, series, time)
) WITHOUT ROWID;

-- body is the API's Event. A probe tells its events again to each new server, so the key keeps them from doubling.
CREATE TABLE events (process TEXT, time INTEGER, label TEXT, body TEXT NOT NULL, PRIMARY KEY (process, time, label));
CREATE INDEX events_by_time ON events (time);

-- body is the API's Logged, and may have the API's Action as its field "report". action is that one's id.
CREATE TABLE log (entry TEXT PRIMARY KEY, time INTEGER NOT NULL, action TEXT, body TEXT NOT NULL);
CREATE INDEX log_by_time ON log (time);
