CREATE OR REPLACE FUNCTION ackgate.enqueue(
    routing_key     text,
    payload         json,
    exchange        text DEFAULT NULL,
    headers         json DEFAULT NULL,
    correlation_id  text DEFAULT NULL,
    priority        integer DEFAULT NULL,
    idempotency_key text DEFAULT NULL,
    deliver_at      timestamptz DEFAULT NULL,
    delay_seconds   double precision DEFAULT NULL,
    ordering_key    text DEFAULT NULL,
    properties      json DEFAULT NULL,
    expires_at      timestamptz DEFAULT NULL,
    ttl_seconds     double precision DEFAULT NULL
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
    micros    CONSTANT bigint := extract(epoch FROM moment) * 1000000;
    -- A UUIDv7: the milliseconds, the version and the microseconds, over a random one's other digits.
    new_id    CONSTANT uuid := lpad(to_hex(micros / 1000), 12, '0') || '7' || lpad(to_hex(micros % 1000 * 4), 3, '0')
        || substr(replace(gen_random_uuid()::text, '-', ''), 17);
    number    CONSTANT bigint := CASE WHEN ordering_key IS NOT NULL THEN nextval('ackgate.ordering_numbers') END;
    amqp      CONSTANT jsonb := ackgate.stored_properties(nullif(nullif(properties::jsonb, 'null'), '[]'));
    due       timestamptz;
    expiry    timestamptz;
    first_use record;
    ending    text;
BEGIN
    IF rules.exchange IS NULL THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = 'start the gateway once, so that its settings are known';
    END IF;
    PERFORM ackgate.check_name('routing_key', coalesce(routing_key, '')),
        ackgate.check_name('correlation_id', correlation_id),
        ackgate.check_name('idempotency_key', idempotency_key),
        ackgate.check_name('ordering_key', ordering_key),
        ackgate.refuse_if(ordering_key IS NOT NULL AND (deliver_at IS NOT NULL OR delay_seconds IS NOT NULL),
            'ordering_key', 'cannot go with `deliver_at` or `delay_seconds`'),
        ackgate.refuse_if(ordering_key IS NOT NULL AND target = '', 'ordering_key',
            'cannot go with the default exchange'),
        ackgate.refuse_if(target = '' AND routing_key ^@ 'ackgate.', 'routing_key',
            'names one of the gateway''s own queues'),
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
            'must be between 0 and ten years'),
        ackgate.refuse_if(expires_at IS NOT NULL AND ttl_seconds IS NOT NULL, 'expires_at',
            'cannot go with `ttl_seconds`'),
        ackgate.refuse_if(expires_at NOT BETWEEN '0001-01-01Z' AND '9999-12-31Z', 'expires_at',
            'must be in the years 1 to 9999'),
        ackgate.refuse_if(ttl_seconds <= 0 OR ttl_seconds > 316224000, 'ttl_seconds',
            'must be more than 0 and at most ten years');
    expiry := coalesce(expires_at, moment + make_interval(secs => ttl_seconds));
    due := coalesce(deliver_at, moment + make_interval(secs => nullif(delay_seconds, 0)));

    -- Goes round only if another transaction takes the key between the two statements.
    LOOP
        IF idempotency_key IS NOT NULL THEN
            SELECT id, ackgate.digest(exchange, routing_key, payload) AS fingerprint INTO first_use
            FROM ackgate.events WHERE idempotency_key = enqueue.idempotency_key AND source = 'sql'
            UNION ALL
            SELECT message_id, fingerprint
            FROM ackgate.erased_keys WHERE key_digest = ackgate.digest('sql', enqueue.idempotency_key, '');
            IF FOUND THEN
                PERFORM ackgate.refuse_if(first_use.fingerprint <> ackgate.digest(target, routing_key, body),
                    'idempotency_key', 'this key was already used with another exchange, routing key or payload');
                SELECT status INTO ending FROM ackgate.messages AS first
                WHERE id = first_use.id AND status IN ('cancelled', 'discarded', 'expired') AND published_at IS NULL
                    AND (deliver_at, expires_at) IS DISTINCT FROM (
                        coalesce(enqueue.deliver_at, accepted_at + make_interval(secs => nullif(delay_seconds, 0))),
                        coalesce(enqueue.expires_at, accepted_at + make_interval(secs => ttl_seconds)));
                PERFORM ackgate.refuse_if(FOUND, 'idempotency_key', format(
                    'this key was already used with another schedule or expiry by the message %s, which is %s; a new event needs a new key',
                    first_use.id, ending));
                RETURN first_use.id;
            END IF;
        END IF;
        INSERT INTO ackgate.events (id, accepted_at, deliver_at, priority, source, exchange, routing_key,
            idempotency_key, correlation_id, headers, payload, ordering_key, ordering_number, properties, expires_at)
        VALUES (new_id, moment, due, coalesce(priority, 4), 'sql', target, routing_key,
            idempotency_key, correlation_id, fields, body, ordering_key, number, amqp, expiry)
        ON CONFLICT (idempotency_key, source) WHERE idempotency_key IS NOT NULL DO NOTHING;
        EXIT WHEN FOUND;
    END LOOP;
    -- A gateway gives the event its deliveries. Doing that here would lock lines for as long as the caller's
    -- transaction lasts.
    INSERT INTO ackgate.outbox (message_id, lane, flow, status, due_at, expires_at, event_bytes, ordering_key, ordering_number)
    VALUES (new_id, 'routing', ackgate.flow(routing_key, due IS NOT NULL), CASE WHEN due > moment THEN 'scheduled' ELSE 'pending' END,
        greatest(due, moment), expiry, ackgate.event_bytes(body, fields), ordering_key, number);
    PERFORM nextval('ackgate.enqueued');
    RETURN new_id;
END $$;

-- Only a user's own view or function, made under the first release, can still be bound to this one.
DO $$
BEGIN
    DROP FUNCTION ackgate.enqueue_format_1;
EXCEPTION WHEN dependent_objects_still_exist THEN
    CREATE OR REPLACE FUNCTION ackgate.enqueue_format_1(
        routing_key text, payload json, exchange text DEFAULT NULL, headers json DEFAULT NULL,
        correlation_id text DEFAULT NULL, priority integer DEFAULT NULL, idempotency_key text DEFAULT NULL,
        deliver_at timestamptz DEFAULT NULL, delay_seconds double precision DEFAULT NULL
    ) RETURNS uuid LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
    AS 'SELECT ackgate.enqueue($1, $2, $3, $4, $5, $6, $7, $8, $9)';
END $$;
