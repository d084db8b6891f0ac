-- Changes whenever the recorded subscriptions do, so that a statement can tell whether the copy in
-- an instance's memory is current. A trigger sets it, so that the first release's writes count too.
CREATE TABLE ackgate.catalog_version (
    is_the_row boolean PRIMARY KEY DEFAULT true CHECK (is_the_row),
    -- Random, because a counter would repeat its values after a restore.
    version    uuid NOT NULL DEFAULT gen_random_uuid()
);
INSERT INTO ackgate.catalog_version DEFAULT VALUES;

CREATE FUNCTION ackgate.renew_catalog_version() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE ackgate.catalog_version SET version = DEFAULT;
    RETURN NULL;
END $$;
REVOKE EXECUTE ON FUNCTION ackgate.renew_catalog_version FROM PUBLIC;

-- The tracked deliveries that are held, queued, processing or retrying, and the dead ones that stop
-- a line. Healing, lag and order read only this table, so their cost does not grow with the
-- finished messages.
CREATE TABLE ackgate.open_deliveries (
    message_id   uuid NOT NULL,
    -- When the message was due, or when its dead letter was replayed.
    open_since   timestamptz NOT NULL,
    -- No copy of the awaited attempt was in the queue before this time. NULL if that is not known.
    sent_after   timestamptz,
    -- The newest copy is in the queue by this time, unless it is still in the outbox. NULL if no copy
    -- is awaited.
    expected_by  timestamptz,
    priority     smallint NOT NULL,
    -- How often healing has sent the awaited attempt again.
    resends      smallint NOT NULL DEFAULT 0,
    subscription text COLLATE "C" NOT NULL,
    -- The rest are NULL outside a line, which is one ordered subscription's deliveries with one key.
    ordering_key text COLLATE "C",
    -- 0 for the head of the line. The others are held, and follow in this order.
    place        bigint,
    -- The number that the head got when its turn came.
    sequence     bigint,
    -- When the head died, if that stops the line.
    stopped_at   timestamptz,
    PRIMARY KEY (message_id, subscription)
) WITH (
    autovacuum_vacuum_scale_factor = 0.05,
    autovacuum_vacuum_threshold = 10000,
    autovacuum_vacuum_cost_delay = 0,
    vacuum_truncate = false
);
-- Comparing with infinity keeps the planner from using these indexes to find one message.
CREATE INDEX open_deliveries_by_turn ON ackgate.open_deliveries (subscription, priority, expected_by)
    WHERE expected_by < 'infinity';
CREATE INDEX open_deliveries_by_age ON ackgate.open_deliveries (subscription, open_since)
    WHERE open_since < 'infinity' AND stopped_at IS NULL;
-- Being unique, it also rules out a second head.
CREATE UNIQUE INDEX lines ON ackgate.open_deliveries (subscription, ordering_key, place)
    WHERE ordering_key IS NOT NULL;
CREATE INDEX stopped_lines ON ackgate.open_deliveries (subscription, ordering_key)
    WHERE stopped_at IS NOT NULL;

-- The first release does not keep that table. A job walks the tracker a page at a time to make up
-- for it, so this migration is quick however large the database is.
CREATE TABLE ackgate.index_walk (
    is_the_row boolean PRIMARY KEY DEFAULT true CHECK (is_the_row),
    began_at   timestamptz NOT NULL DEFAULT now(),
    -- The last message that the walk has looked at. NULL between walks.
    last_id    uuid DEFAULT '00000000-0000-0000-0000-000000000000'
);
INSERT INTO ackgate.index_walk DEFAULT VALUES;

-- When each push endpoint may next be called, by any instance.
CREATE TABLE ackgate.push_waits (
    subscription text COLLATE "C" NOT NULL,
    -- Names the `rate_limit`, or the URL that sent a Retry-After. So neither outlasts its setting.
    cause        text COLLATE "C" NOT NULL,
    not_before   timestamptz NOT NULL,
    PRIMARY KEY (subscription, cause)
);

-- Numbers keyed events as they are stored, and deliveries as their turn comes. A session must not
-- cache any, or a later event could get a lower number.
CREATE SEQUENCE ackgate.ordering_numbers CACHE 1;

-- Finds a key's messages. Building such an index on `events` would lock that table for long.
CREATE TABLE ackgate.keyed_messages (
    message_id   uuid NOT NULL,
    number       bigint NOT NULL,
    ordering_key text COLLATE "C" NOT NULL,
    PRIMARY KEY (ordering_key, message_id)
);

CREATE TABLE ackgate.audit (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at           timestamptz NOT NULL DEFAULT now(),
    matched      bigint NOT NULL,
    key          text NOT NULL,
    action       text NOT NULL,
    -- Has no value that could quote a message.
    selector     jsonb NOT NULL,
    -- Those values, until the next erasure.
    quoted_parts jsonb
);
CREATE INDEX audit_by_age ON ackgate.audit (at);
CREATE INDEX audit_with_quotes ON ackgate.audit (id) WHERE quoted_parts IS NOT NULL;

-- What keeps a repeat a duplicate once the idempotency key itself is erased.
CREATE TABLE ackgate.erased_keys (
    message_id  uuid PRIMARY KEY,
    key_digest  bytea NOT NULL,
    fingerprint bytea NOT NULL
);
CREATE INDEX erased_keys_by_digest ON ackgate.erased_keys (key_digest);

-- The parts are joined by NULs, which no text can hold.
CREATE FUNCTION ackgate.digest(first text, second text, rest bytea) RETURNS bytea LANGUAGE sql STABLE
RETURN sha256(convert_to(first, 'UTF8') || decode('00', 'hex') || convert_to(second, 'UTF8') || decode('00', 'hex') || rest);
REVOKE EXECUTE ON FUNCTION ackgate.digest FROM PUBLIC;

-- What errors have in common that differ only by their numbers, ids and white space.
CREATE FUNCTION ackgate.error_shape(error text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN btrim(regexp_replace(regexp_replace(error COLLATE "C", '[A-Za-z0-9_-]*[0-9][A-Za-z0-9_-]*', '0', 'g'), '[[:space:]]+', ' ', 'g'));
REVOKE EXECUTE ON FUNCTION ackgate.error_shape FROM PUBLIC;

-- The messages that have yet to expire. Building such an index on `events` would lock it for long.
CREATE TABLE ackgate.expiries (
    message_id uuid NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (expires_at, message_id)
) WITH (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);

-- A table in a publication cannot be updated without this, or a primary key.
ALTER TABLE ackgate.totals REPLICA IDENTITY FULL;
