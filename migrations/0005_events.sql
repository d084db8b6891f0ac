ALTER TABLE ackgate.events
    ADD ordering_key text COLLATE "C",
    ADD ordering_number bigint,
    ADD expires_at timestamptz,
    -- Erasure is the only thing that ever updates an event. The digest still tells its copies from
    -- other people's messages.
    ADD erased_payload_digest bytea;

-- Postgres's default takes several times as long on a large payload. Stored rows stay as they are.
DO $$
BEGIN
    ALTER TABLE ackgate.events ALTER payload SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN NULL;
END $$;
