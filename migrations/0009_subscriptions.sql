-- Set while an operator has the subscription paused.
ALTER TABLE ackgate.subscriptions ADD pause jsonb;

CREATE TRIGGER renew_catalog_version
AFTER INSERT OR DELETE OR UPDATE OF settings, bindings, delays_ms, is_pruned, pause ON ackgate.subscriptions
FOR EACH STATEMENT EXECUTE FUNCTION ackgate.renew_catalog_version();
