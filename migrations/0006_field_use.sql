-- A table in a publication cannot be updated without this, or a primary key.
ALTER TABLE ackgate.totals REPLICA IDENTITY FULL;

-- When each push endpoint may next be called, by any instance.
CREATE TABLE ackgate.push_waits (
    subscription text COLLATE "C" NOT NULL,
    -- Names the `rate_limit`, or the URL that sent a Retry-After. So neither outlasts its setting.
    cause        text COLLATE "C" NOT NULL,
    not_before   timestamptz NOT NULL,
    PRIMARY KEY (subscription, cause)
);
