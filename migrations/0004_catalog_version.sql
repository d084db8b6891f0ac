-- Changes whenever the recorded subscriptions do, so that a statement can tell whether the copy in
-- an instance's memory is current. A trigger sets it, so that the first release's writes count too.
CREATE TABLE ackgate.catalog_version (
    is_the_row boolean PRIMARY KEY DEFAULT true CHECK (is_the_row),
    -- Random, because a counter would repeat its values after a restore.
    version    uuid NOT NULL DEFAULT gen_random_uuid()
);
INSERT INTO ackgate.catalog_version DEFAULT VALUES;

CREATE FUNCTION ackgate.renew_catalog_version() RETURNS trigger
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE ackgate.catalog_version SET version = DEFAULT;
    RETURN NULL;
END $$;
REVOKE EXECUTE ON FUNCTION ackgate.renew_catalog_version FROM PUBLIC;

CREATE TRIGGER renew_catalog_version
AFTER INSERT OR DELETE OR UPDATE OF settings, bindings, delays_ms, is_pruned ON ackgate.subscriptions
FOR EACH STATEMENT EXECUTE FUNCTION ackgate.renew_catalog_version();
