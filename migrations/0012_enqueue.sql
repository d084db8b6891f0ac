-- Checks a header's value, and gives the bytes that it counts for.
CREATE FUNCTION ackgate.measure_header(field text, value jsonb, levels_left integer) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    bytes integer := 1;
    name  text;
    child jsonb;
BEGIN
    CASE jsonb_typeof(value)
        WHEN 'string' THEN RETURN octet_length(convert_to(value #>> '{}', 'UTF8'));
        WHEN 'number' THEN
            PERFORM ackgate.refuse_if(
                abs(value::numeric) > CASE scale(value::numeric) WHEN 0 THEN 9223372036854775807 ELSE 9007199254740991 END,
                field, 'too large for an AMQP number; send it as a string');
            RETURN 8;
        WHEN 'boolean', 'null' THEN RETURN 1;
        ELSE PERFORM ackgate.refuse_if(levels_left = 0, field, 'is nested more than 16 levels deep');
    END CASE;
    FOR name, child IN
        SELECT * FROM jsonb_each(CASE jsonb_typeof(value) WHEN 'object' THEN value END)
        UNION ALL
        SELECT NULL, * FROM jsonb_array_elements(CASE jsonb_typeof(value) WHEN 'array' THEN value END)
    LOOP
        PERFORM ackgate.check_name(field, name), ackgate.refuse_if(name ^@ '$serde_json::', field, 'has a reserved name');
        bytes := bytes + coalesce(octet_length(convert_to(name, 'UTF8')), 1)
            + ackgate.measure_header(field, child, levels_left - 1);
    END LOOP;
    RETURN bytes;
END $$;

CREATE OR REPLACE FUNCTION ackgate.check_headers(headers jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    name  text;
    value jsonb;
    bytes integer := 0;
BEGIN
    PERFORM ackgate.refuse_if(jsonb_typeof(headers) <> 'object', 'headers', 'must be an object');
    FOR name, value IN SELECT * FROM jsonb_each(headers) LOOP
        PERFORM ackgate.check_name('headers', name);
        PERFORM ackgate.refuse_if(
            name IN ('CC', 'BCC') OR name ~* ('^(ackgate-|x-(first-death|last-death|stream)-|x-(acquired-count'
                '|cc|death|delay|delivery-count|deduplication-header|received-from)$)'),
            'headers.' || name, 'this name is reserved for the broker or the gateway');
        bytes := bytes + octet_length(convert_to(name, 'UTF8')) + ackgate.measure_header('headers.' || name, value, 16);
    END LOOP;
    PERFORM ackgate.refuse_if(bytes > 4096, 'headers', bytes || ' bytes in all; the limit is 4096');
END $$;

-- Checks an event's properties, and gives them as `events` holds them.
CREATE FUNCTION ackgate.stored_properties(given jsonb) RETURNS jsonb
LANGUAGE plpgsql STRICT AS $$
DECLARE
    name   text;
    value  jsonb;
    stored jsonb := '{"content_type": "application/json"}';
BEGIN
    PERFORM ackgate.refuse_if(jsonb_typeof(given) <> 'object', 'properties', 'must be an object');
    FOR name, value IN SELECT * FROM jsonb_each(jsonb_strip_nulls(given)) LOOP
        PERFORM ackgate.refuse_if(name NOT IN ('type', 'reply_to', 'app_id', 'content_type', 'content_encoding'),
                'properties.' || name, 'is not among type, reply_to, app_id, content_type and content_encoding'),
            ackgate.refuse_if(jsonb_typeof(value) <> 'string', 'properties.' || name, 'must be a string'),
            ackgate.check_name('properties.' || name, value #>> '{}');
        stored := stored || jsonb_build_object(CASE name WHEN 'type' THEN 'kind' ELSE name END, value);
    END LOOP;
    RETURN stored;
END $$;

REVOKE EXECUTE ON FUNCTION ackgate.measure_header, ackgate.stored_properties FROM PUBLIC;

-- A function cannot gain arguments, and an overload would make calls by name ambiguous. The old one
-- stays under another name, for the calls under way and for any view or function that is bound to it.
ALTER FUNCTION ackgate.enqueue RENAME TO enqueue_format_1;

CREATE FUNCTION ackgate.enqueue(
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
    INSERT INTO ackgate.tracker (id, changed_at) VALUES (new_id, moment);
    INSERT INTO ackgate.outbox (message_id, due_at, payload_bytes, ordering_key, ordering_number)
    VALUES (new_id, greatest(due, moment), length(body), ordering_key, number);
    IF ordering_key IS NOT NULL THEN
        INSERT INTO ackgate.keyed_messages (ordering_key, message_id, number) VALUES (ordering_key, new_id, number);
    END IF;
    IF expiry IS NOT NULL THEN
        INSERT INTO ackgate.expiries (expires_at, message_id) VALUES (expiry, new_id);
    END IF;
    PERFORM nextval('ackgate.enqueued');
    RETURN new_id;
END $$;

-- The new function gets the old one's owner and grants, and no others.
DO $$
DECLARE
    old   CONSTANT pg_proc := (SELECT p FROM pg_proc AS p WHERE oid = 'ackgate.enqueue_format_1'::regproc);
    entry record;
BEGIN
    EXECUTE format('ALTER FUNCTION ackgate.enqueue OWNER TO %s', old.proowner::regrole);
    FOR entry IN
        SELECT oid = old.oid AS is_old, is_grantable,
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS role
        FROM pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner)))
        WHERE oid IN (old.oid, 'ackgate.enqueue'::regproc) AND grantee <> proowner ORDER BY is_old
    LOOP
        EXECUTE format(CASE
            WHEN NOT entry.is_old THEN 'REVOKE EXECUTE ON FUNCTION ackgate.enqueue FROM %s'
            WHEN entry.is_grantable THEN 'GRANT EXECUTE ON FUNCTION ackgate.enqueue TO %s WITH GRANT OPTION'
            ELSE 'GRANT EXECUTE ON FUNCTION ackgate.enqueue TO %s'
        END, entry.role);
    END LOOP;
END $$;
