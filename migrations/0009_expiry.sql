ALTER TABLE ackgate.events ADD expires_at timestamptz;

-- The messages that have yet to expire. Building such an index on `events` would lock it for long.
CREATE TABLE ackgate.expiries (
    message_id uuid NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (expires_at, message_id)
) WITH (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = false);

-- Both only gain `expired`, so NOT VALID spares a scan of rows that are known to pass.
ALTER TABLE ackgate.tracker DROP CONSTRAINT status_fits_published_at,
    ADD CONSTRAINT status_fits_published_at CHECK (CASE
        WHEN status IN ('pending', 'unroutable', 'failed', 'cancelled') THEN published_at IS NULL
        WHEN status = 'published' THEN published_at IS NOT NULL
        ELSE status IN ('consumed', 'dead', 'discarded', 'expired')
    END) NOT VALID;
ALTER TABLE ackgate.deliveries DROP CONSTRAINT deliveries_status_check,
    ADD CONSTRAINT deliveries_status_check CHECK (status IN
        ('queued', 'processing', 'retrying', 'consumed', 'dead', 'discarded', 'untracked', 'expired')) NOT VALID;

CREATE OR REPLACE VIEW ackgate.messages AS
SELECT id, accepted_at, deliver_at, priority, source, exchange, routing_key, idempotency_key,
       correlation_id, headers, published_at, publish_attempts, tracked, untracked, last_error,
       CASE WHEN status = 'pending' AND deliver_at > now() THEN 'scheduled' ELSE status END AS status,
       ordering_key, erased_at, expires_at, properties, operations
FROM ackgate.tracker JOIN ackgate.events USING (id);
