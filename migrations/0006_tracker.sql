ALTER TABLE ackgate.tracker
    ADD erased_at timestamptz,
    -- The latest replays, discards and cancels. NULL if there have been none.
    ADD operations jsonb,
    -- The check only gains `expired`, so NOT VALID spares a scan of rows that are known to pass.
    DROP CONSTRAINT status_fits_published_at,
    ADD CONSTRAINT status_fits_published_at CHECK (CASE
        WHEN status IN ('pending', 'unroutable', 'failed', 'cancelled') THEN published_at IS NULL
        WHEN status = 'published' THEN published_at IS NOT NULL
        ELSE status IN ('consumed', 'dead', 'discarded', 'expired')
    END) NOT VALID;
