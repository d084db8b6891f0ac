ALTER TABLE ackgate.outbox
    -- A queue has refused this first publish, so the others have it.
    ADD was_nacked boolean NOT NULL DEFAULT false,
    -- A first publish has these two until its message has joined its lines.
    ADD ordering_key text COLLATE "C",
    ADD ordering_number bigint,
    -- What a copy for an ordered subscription tells its consumer.
    ADD sequence bigint;
CREATE INDEX outbox_by_ordering_key ON ackgate.outbox (ordering_key, ordering_number)
    WHERE ordering_key IS NOT NULL;
