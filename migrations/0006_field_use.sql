-- A table in a publication cannot be updated without this, or a primary key.
ALTER TABLE ackgate.totals REPLICA IDENTITY FULL;

-- When each push endpoint may next be called, by any instance.
CREATE TABLE ackgate.push_waits (
    subscription text COLLATE "C" NOT NULL,
    -- Names the `rate_limit`, or the URL that sent a Retry-After. So neither outlasts its setting.
    cause        text COLLATE "C" NOT NULL,
    not_before   timestamptz NOT NULL,
    PRIMARY KEY (subscription, cause)
);

-- Postgres's default takes several times as long on a large payload. Stored rows stay as they are.
DO $$
BEGIN
    ALTER TABLE ackgate.events ALTER payload SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN NULL;
END $$;

-- A queue has refused this first publish, so the others have it.
ALTER TABLE ackgate.outbox ADD was_nacked boolean NOT NULL DEFAULT false;
