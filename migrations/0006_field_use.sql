-- A table in a publication cannot be updated without this, or a primary key.
ALTER TABLE ackgate.totals REPLICA IDENTITY FULL;

-- When each push endpoint may next be called, by any instance.
CREATE TABLE ackgate.push_turns (
    subscription text COLLATE "C" PRIMARY KEY,
    -- The first turn under `rate_limit` that no instance has taken.
    next_turn_at timestamptz NOT NULL DEFAULT '-infinity',
    -- From the endpoint's Retry-After.
    not_before   timestamptz NOT NULL DEFAULT '-infinity'
);

-- Replacing the function keeps the grants on it.
CREATE OR REPLACE FUNCTION ackgate.enqueue(
    routing_key     text,
    payload         json,
    exchange        text DEFAULT NULL,
    headers         json DEFAULT NULL,
    correlation_id  text DEFAULT NULL,
    priority        integer DEFAULT NULL,
    idempotency_key text DEFAULT NULL,
    deliver_at      timestamptz DEFAULT NULL,
    delay_seconds   double precision DEFAULT NULL
) RETURNS uuid
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_column
DECLARE
    rules     CONSTANT ackgate.event_rules := (SELECT r FROM ackgate.event_rules AS r);
    target    CONSTANT text := coalesce(exchange, rules.exchange);
    body      CONSTANT bytea := convert_to(payload::text, 'UTF8');
    -- PHP writes an empty map as [].
    fields    CONSTANT jsonb := nullif(nullif(headers::jsonb, 'null'), '[]');
    -- Not now(), which is when the caller's transaction began.
    moment    CONSTANT timestamptz := clock_timestamp();
    -- A UUIDv7: the time in milliseconds and the version, over a random one's other digits.
    new_id    CONSTANT uuid := lpad(to_hex((extract(epoch FROM moment) * 1000)::bigint), 12, '0') || '7'
        || substr(replace(gen_random_uuid()::text, '-', ''), 14);
    due       timestamptz;
    first_use ackgate.events;
BEGIN
    IF rules.exchange IS NULL THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = 'start the gateway once, so that its settings are known';
    END IF;
    PERFORM ackgate.check_name('routing_key', coalesce(routing_key, '')),
        ackgate.check_name('correlation_id', correlation_id),
        ackgate.check_name('idempotency_key', idempotency_key),
        ackgate.refuse_if(body IS NULL, 'payload', 'is NULL; JSON''s null is ''null'''),
        ackgate.refuse_if(length(body) > rules.max_payload, 'payload',
            format('is %s bytes; `max_payload` is %s', length(body), rules.max_payload)),
        ackgate.refuse_if(ackgate.nests_too_deep(payload::text), 'payload', 'is nested more than 100 levels deep'),
        ackgate.refuse_if(target <> ALL (rules.exchange || rules.other_exchanges), 'exchange',
            'is neither `exchange` nor among `other_exchanges` in the settings'),
        ackgate.check_headers(fields),
        ackgate.refuse_if(priority NOT BETWEEN 0 AND 10, 'priority', 'must be 0 to 10'),
        ackgate.refuse_if(deliver_at IS NOT NULL AND delay_seconds IS NOT NULL, 'deliver_at',
            'cannot go with `delay_seconds`'),
        ackgate.refuse_if(deliver_at NOT BETWEEN '0001-01-01Z' AND '9999-12-31Z', 'deliver_at',
            'must be in the years 1 to 9999'),
        ackgate.refuse_if(delay_seconds NOT BETWEEN 0 AND 316224000, 'delay_seconds',
            'must be between 0 and ten years');
    due := coalesce(deliver_at, moment + make_interval(secs => nullif(delay_seconds, 0)));

    -- Goes round only if retention takes the first use of the key between the two statements.
    LOOP
        INSERT INTO ackgate.events (id, accepted_at, deliver_at, priority, source, exchange, routing_key,
            idempotency_key, correlation_id, headers, payload)
        VALUES (new_id, moment, due, coalesce(priority, 4), 'sql', target, routing_key,
            idempotency_key, correlation_id, fields, body)
        ON CONFLICT (idempotency_key, source) WHERE idempotency_key IS NOT NULL DO NOTHING;
        EXIT WHEN FOUND;

        SELECT * INTO first_use FROM ackgate.events
        WHERE idempotency_key = enqueue.idempotency_key AND source = 'sql';
        IF FOUND THEN
            PERFORM ackgate.refuse_if(
                (first_use.exchange, first_use.routing_key, first_use.payload) <> (target, routing_key, body),
                'idempotency_key', 'this key was already used with another exchange, routing key or payload');
            RETURN first_use.id;
        END IF;
    END LOOP;
    INSERT INTO ackgate.tracker (id, changed_at) VALUES (new_id, moment);
    INSERT INTO ackgate.outbox (message_id, due_at, payload_bytes) VALUES (new_id, greatest(due, moment), length(body));
    PERFORM nextval('ackgate.enqueued');
    RETURN new_id;
END $$;
