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
