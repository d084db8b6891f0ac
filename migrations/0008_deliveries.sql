-- The check only gains `expired`, so NOT VALID spares a scan of rows that are known to pass.
ALTER TABLE ackgate.deliveries DROP CONSTRAINT deliveries_status_check,
    ADD CONSTRAINT deliveries_status_check CHECK (status IN
        ('queued', 'processing', 'retrying', 'consumed', 'dead', 'discarded', 'untracked', 'expired')) NOT VALID;
