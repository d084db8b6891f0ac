//! Judges the order in which one ordered subscription's consumer got its messages. No I/O.

use std::collections::HashMap;

use crate::support::Attempt;

/// What the consumer has seen of one message.
struct Seen {
    /// These two are places in the consumer's ledger.
    started: usize,
    /// The attempt that ended the message or, if it never saw that one, the last new attempt.
    ended: usize,
    has_ended: bool,
    highest_attempt: i64,
    sequence: Option<i64>,
}

/// The messages that started before the one ahead of them had ended, or whose sequence did not grow.
///
/// `lines` has each key's message ids in the order of sending. A copy of an earlier attempt may come
/// again at any time, but must bear its old sequence. A message that is `dead` may have used its last
/// attempts on leases that no consumer saw.
pub fn violations<'a>(
    lines: impl IntoIterator<Item = &'a Vec<String>>,
    attempts: &[Attempt],
    is_an_end: impl Fn(&Attempt) -> bool,
    is_dead: impl Fn(&str) -> bool,
) -> Vec<String> {
    let (mut all_seen, mut violations) = (HashMap::<&str, Seen>::new(), Vec::new());
    for (place, attempt @ Attempt { id, number, sequence, .. }) in attempts.iter().enumerate() {
        let seen = all_seen.entry(id).or_insert(Seen {
            started: place,
            ended: place,
            has_ended: false,
            highest_attempt: 0,
            sequence: *sequence,
        });
        if !seen.has_ended && (*number > seen.highest_attempt || is_an_end(attempt)) {
            (seen.ended, seen.highest_attempt, seen.has_ended) =
                (place, *number, is_an_end(attempt));
        }
        violations.extend((seen.sequence != *sequence).then(|| id.clone()));
    }
    for [ahead, id] in lines.into_iter().flat_map(|line| line.array_windows()) {
        let Some(seen) = all_seen.get(&**id) else { continue };
        let is_in_turn = all_seen.get(&**ahead).map_or(is_dead(ahead), |before| {
            (before.has_ended || is_dead(ahead))
                && before.ended < seen.started
                && before.sequence.is_some_and(|before| Some(before) < seen.sequence)
        });
        violations.extend((!is_in_turn).then(|| id.clone()));
    }
    violations
}
