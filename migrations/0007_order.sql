-- Numbers keyed events as they are stored, and deliveries as their turn comes. A session must not
-- cache any, or a later event could get a lower number.
CREATE SEQUENCE ackgate.ordering_numbers CACHE 1;

ALTER TABLE ackgate.events ADD ordering_key text COLLATE "C", ADD ordering_number bigint;

-- Finds a key's messages. Building such an index on `events` would lock that table for long.
CREATE TABLE ackgate.keyed_messages (
    message_id   uuid NOT NULL,
    number       bigint NOT NULL,
    ordering_key text COLLATE "C" NOT NULL,
    PRIMARY KEY (ordering_key, message_id)
);

ALTER TABLE ackgate.outbox
    -- A first publish has these two until its message has joined its lines.
    ADD ordering_key text COLLATE "C",
    ADD ordering_number bigint,
    -- What a copy for an ordered subscription tells its consumer.
    ADD sequence bigint;
CREATE INDEX outbox_by_ordering_key ON ackgate.outbox (ordering_key, ordering_number)
    WHERE ordering_key IS NOT NULL;

-- `held` is not stored: it is a queued delivery that is not at the head of its line.
CREATE OR REPLACE VIEW ackgate.delivery_states AS
SELECT id AS message_id, name AS subscription, coalesce(name = ANY (tracked), false) AS is_tracked,
       CASE
           WHEN d.status = 'untracked' AND retry_at > now() THEN 'retrying'
           WHEN d.status <> 'queued' THEN d.status
           WHEN d.status IS NULL AND t.status = 'discarded' AND published_at IS NULL THEN 'discarded'
           WHEN (SELECT place > 0 FROM ackgate.open_deliveries AS o WHERE o.message_id = id AND o.subscription = name)
               THEN 'held'
           WHEN d.status = 'queued' OR name = ANY (tracked) THEN 'queued'
           ELSE 'untracked'
       END AS status,
       coalesce(attempts, 0) AS attempts, consumed_at, retry_at,
       coalesce(failures, '[]') AS failures, failures -> -1 ->> 'error' AS last_error,
       coalesce(d.changed_at, published_at) AS changed_at
FROM ackgate.tracker AS t
CROSS JOIN unnest(tracked || untracked) AS name
LEFT JOIN ackgate.deliveries AS d ON d.message_id = id AND d.subscription = name;
