//! Feeds damaged copies of good input to the parsers' tests. proptest makes the cases and shrinks
//! one that fails. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer or another run.

use proptest::{
    prelude::*,
    sample::{Index, select},
    test_runner::{Config, RngSeed, TestRunner},
};

/// Pieces of text that parsers tend to trip over, with `|` between them.
const AWKWARD_TEXT: &str = "\"|\\|{|}|[|]|,|:| |\r\n|\0|\u{feff}|\u{a0}|€|\\u0000|\\ud800|null|true\
    |-1|0|1e400|1e-400|2147483648|-9223372036854775808|18446744073709551616|=|%|%FF|.|+";

/// What takes the place of a few bytes of the input.
#[derive(Debug, Clone)]
enum Edit {
    Bytes(Vec<u8>),
    Repeat(usize),
    EndOfSample(Index, Index),
}

/// So many cases from a fixed seed, unless the environment asks for others.
pub fn config(cases: u32) -> Config {
    let defaults = Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    proptest::test_runner::contextualize_config(defaults)
}

/// Calls `check` with damaged copies of the samples, and names the simplest on which it panics.
pub fn mutations_of(samples: &[&[u8]], check: impl Fn(&[u8])) {
    let edit = prop_oneof![
        1 => prop::collection::vec(any::<u8>(), 0..2).prop_map(Edit::Bytes),
        2 => select(Vec::from_iter(AWKWARD_TEXT.split('|'))).prop_map(|text| Edit::Bytes(text.into())),
        1 => (0..300usize).prop_map(Edit::Repeat),
        1 => any::<(Index, Index)>().prop_map(|(sample, from)| Edit::EndOfSample(sample, from)),
    ];
    let edits = prop::collection::vec((any::<Index>(), 0..6usize, edit), 0..4);
    let inputs = (any::<Index>(), edits).prop_map(|(sample, edits)| {
        let mut input = sample.get(samples).to_vec();
        for (start, length, edit) in edits {
            let start = start.index(input.len() + 1);
            let range = start..input.len().min(start + length);
            let replacement = match edit {
                Edit::Bytes(bytes) => bytes,
                Edit::Repeat(times) => input[range.clone()].repeat(times),
                Edit::EndOfSample(sample, from) => {
                    let sample = sample.get(samples);
                    sample[from.index(sample.len())..].to_vec()
                }
            };
            input.splice(range, replacement);
        }
        bytes::Bytes::from(input)
    });
    let run = TestRunner::new(config(10_000)).run(&inputs, |input| {
        check(&input);
        Ok(())
    });
    run.unwrap();
}
