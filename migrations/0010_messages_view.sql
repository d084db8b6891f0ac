CREATE OR REPLACE VIEW ackgate.messages AS
SELECT id, accepted_at, deliver_at, priority, source, exchange, routing_key, idempotency_key,
       correlation_id, headers, published_at, publish_attempts, tracked, untracked, last_error,
       CASE WHEN status = 'pending' AND deliver_at > now() THEN 'scheduled' ELSE status END AS status,
       ordering_key, erased_at, expires_at, properties, operations
FROM ackgate.tracker JOIN ackgate.events USING (id);
