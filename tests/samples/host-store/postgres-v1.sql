-- From pg_dump --inserts, less its settings and the schema's name.
CREATE TABLE arraynode_format (
    version integer
);
CREATE TABLE arraynode_maps (
    key text NOT NULL,
    "position" bigint NOT NULL,
    uid text NOT NULL,
    version text NOT NULL,
    done boolean NOT NULL,
    status text NOT NULL,
    abort_reason text NOT NULL,
    submitted text NOT NULL,
    spec_id text NOT NULL,
    spec text NOT NULL
);
ALTER TABLE arraynode_maps ALTER COLUMN "position" ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME arraynode_maps_position_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
INSERT INTO arraynode_format VALUES (1);
INSERT INTO arraynode_maps OVERRIDING SYSTEM VALUE VALUES ('0f27529487e95082cf0bd9f021be1ede2adc650b34db2ba96235d8805ad49bb3', 1, '"ended"', '00f0923cec28ac28bbf17fbe2879e31a', true, '{"version": 4, "uid": "ended", "size": 3, "batch": 1, "revision": 0, "generation": 0, "done": true, "reason": "", "waiting": "", "sink_phase": "", "phase_version": 0, "partial": false, "claim": "", "source": "", "workers": 0, "phase": "aborted", "abandoned": [], "causes": [], "backoffs": [], "columns": {"phase": [""], "attempt": [""], "user_failures": [""], "system_failures": [""], "cause": [""], "off_spot": [""], "memory_doublings": [""], "due": ["eAF7AAAA4QDh"], "held": [""], "overdue": [""], "unreported": [""], "generation": [""], "cached": [""]}, "checksum": "81d8dbb5"}', '"enough"', '{"size": 3}', 'f63c3b5e667cf4a4530abc4003e67ac5', '{"version": 3, "parallelism": 100, "batch": 1, "slots": null, "rate": null, "retries": 0, "system_retries": 3, "min_successes": null, "min_success_ratio": null, "keep_going": false, "timeout_seconds": null, "interruptible": false, "unschedulable_timeout_seconds": 300.0, "start_timeout_seconds": 300.0, "suspend": false, "name": "m", "uid": "ended", "task": {"command": ["true"], "inputs": {"x": "int"}, "outputs": {}, "constants": {}, "references": {}}, "items": {"x": [0, 1, 2]}, "output_prefix": "/unused", "pod": null, "agent": null, "cache": null, "open": false, "size": 3}');
INSERT INTO arraynode_maps OVERRIDING SYSTEM VALUE VALUES ('80270e39ab5a8e50f949b1287e9432cef723e843964056ef04e1f185a4d3b301', 2, '"new"', '0f3f5999eef947208db6d46992123742', false, '{"version": 4, "uid": "new", "size": 3, "batch": 1, "revision": 0, "generation": 0, "done": false, "reason": "", "waiting": "", "sink_phase": "", "phase_version": 0, "partial": false, "claim": "", "source": "", "workers": 0, "phase": "pending", "abandoned": [], "causes": [], "backoffs": [], "columns": {"phase": [""], "attempt": [""], "user_failures": [""], "system_failures": [""], "cause": [""], "off_spot": [""], "memory_doublings": [""], "due": ["eAF7AAAA4QDh"], "held": [""], "overdue": [""], "unreported": [""], "generation": [""], "cached": [""]}, "checksum": "6734cf27"}', 'null', '{"size": 3}', 'd0dcfcef6ca5df5cdf797a5fa4426fc5', '{"version": 3, "parallelism": 100, "batch": 1, "slots": null, "rate": null, "retries": 0, "system_retries": 3, "min_successes": null, "min_success_ratio": null, "keep_going": false, "timeout_seconds": null, "interruptible": false, "unschedulable_timeout_seconds": 300.0, "start_timeout_seconds": 300.0, "suspend": false, "name": "m", "uid": "new", "task": {"command": ["true"], "inputs": {"x": "int"}, "outputs": {}, "constants": {}, "references": {}}, "items": {"x": [0, 1, 2]}, "output_prefix": "/unused", "pod": null, "agent": null, "cache": null, "open": false, "size": 3}');
SELECT pg_catalog.setval('arraynode_maps_position_seq', 2, true);
ALTER TABLE ONLY arraynode_maps
    ADD CONSTRAINT arraynode_maps_pkey PRIMARY KEY (key);
CREATE INDEX arraynode_unfinished ON arraynode_maps USING btree ("position") WHERE (NOT done);
