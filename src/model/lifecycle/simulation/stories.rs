//! The steps that a story is made of, and how often each comes.

use proptest::prelude::*;

use super::{DeliveryChange, NOW, PULL, PublishChange, SetbackCause};

#[derive(Debug, Clone)]
pub enum Step {
    /// The relay publishes. The flags say which queues take the message.
    Publish(Option<SetbackCause>, [bool; 3]),
    /// The relay records the broker's answer.
    Settle,
    SendCopies,
    /// A consumer takes a copy, which the broker may also keep and deliver again.
    Take(usize, bool),
    Finish(usize, Ending),
    /// The broker loses a tracked subscription's copies.
    Lose(usize),
    /// Healing takes the delivery for lost, rightly or not.
    Heal(usize),
    Operate(PublishChange),
    OperateOn(usize, DeliveryChange),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Ending {
    Succeed,
    Fail,
    GiveUp,
    Release,
    RunOut,
}

pub fn stories() -> impl Strategy<Value = Vec<Step>> {
    use Ending::*;
    use SetbackCause::*;
    use prop::sample::select;
    let causes = select(vec![
        Unroutable,
        Refused,
        Refused,
        TopologyMissing,
        QueueFull,
        QueueSilent,
        NoAnswer,
    ]);
    let of_messages = vec![
        PublishChange::Cancelled,
        PublishChange::Replayed { after: NOW },
        PublishChange::Discarded,
    ];
    let of_deliveries = vec![
        DeliveryChange::Replayed { after: NOW },
        DeliveryChange::SentAgain { after: NOW },
        DeliveryChange::Discarded,
    ];
    let step = prop_oneof![
        4 => (prop::option::weighted(0.8, causes), any::<[bool; 3]>()).prop_map(|(a, b)| Step::Publish(a, b)),
        4 => Just(Step::Settle),
        3 => Just(Step::SendCopies),
        8 => (0..3usize, any::<bool>()).prop_map(|(a, b)| Step::Take(a, b)),
        8 => (0..3usize, select(vec![Succeed, Fail, Fail, Fail, GiveUp, Release, RunOut]))
            .prop_map(|(a, b)| Step::Finish(a, b)),
        1 => (PULL..3).prop_map(Step::Lose),
        1 => (PULL..3).prop_map(Step::Heal),
        1 => select(of_messages).prop_map(Step::Operate),
        1 => (0..3usize, select(of_deliveries)).prop_map(|(a, b)| Step::OperateOn(a, b)),
    ];
    prop::collection::vec(step, 1..80)
}
