-- Set while an operator has the subscription paused.
ALTER TABLE ackgate.subscriptions ADD pause jsonb;
CREATE OR REPLACE TRIGGER renew_catalog_version
AFTER INSERT OR DELETE OR UPDATE OF settings, bindings, delays_ms, is_pruned, pause ON ackgate.subscriptions
FOR EACH STATEMENT EXECUTE FUNCTION ackgate.renew_catalog_version();

CREATE TABLE ackgate.audit (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at           timestamptz NOT NULL DEFAULT now(),
    matched      bigint NOT NULL,
    key          text NOT NULL,
    action       text NOT NULL,
    -- Has no value that could quote a message.
    selector     jsonb NOT NULL,
    -- Those values, until the next erasure.
    quoted_parts jsonb
);
CREATE INDEX audit_by_age ON ackgate.audit (at);
CREATE INDEX audit_with_quotes ON ackgate.audit (id) WHERE quoted_parts IS NOT NULL;

-- Erasure is the only thing that ever updates an event. The digest still tells its copies from
-- other people's messages.
ALTER TABLE ackgate.events ADD erased_payload_digest bytea;
ALTER TABLE ackgate.tracker ADD erased_at timestamptz,
    -- The latest replays, discards and cancels. NULL if there have been none.
    ADD operations jsonb;

-- What keeps a repeat a duplicate once the idempotency key itself is erased.
CREATE TABLE ackgate.erased_keys (
    message_id  uuid PRIMARY KEY,
    key_digest  bytea NOT NULL,
    fingerprint bytea NOT NULL
);
CREATE INDEX erased_keys_by_digest ON ackgate.erased_keys (key_digest);

-- The parts are joined by NULs, which no text can hold.
CREATE FUNCTION ackgate.digest(first text, second text, rest bytea) RETURNS bytea LANGUAGE sql STABLE
RETURN sha256(convert_to(first, 'UTF8') || decode('00', 'hex') || convert_to(second, 'UTF8') || decode('00', 'hex') || rest);
REVOKE EXECUTE ON FUNCTION ackgate.digest FROM PUBLIC;

-- What errors have in common that differ only by their numbers, ids and white space.
CREATE FUNCTION ackgate.error_shape(error text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN btrim(regexp_replace(regexp_replace(error COLLATE "C", '[A-Za-z0-9_-]*[0-9][A-Za-z0-9_-]*', '0', 'g'), '[[:space:]]+', ' ', 'g'));
REVOKE EXECUTE ON FUNCTION ackgate.error_shape FROM PUBLIC;
