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
