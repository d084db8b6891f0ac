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
