//! A short fault run, and proof that its checker can fail.

use crate::{
    fault_run::{
        self, FAULTS, Fault, Plan,
        checker::{History, Sent, judge},
        events,
    },
    support::Attempt,
};

#[tokio::test(flavor = "multi_thread")]
async fn a_short_run_loses_nothing() {
    short_run(None).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PgBouncer: run scripts/test"]
async fn a_short_run_through_pgbouncer_with_every_table_published_loses_nothing() {
    short_run(Some("transaction".to_owned())).await;
}

async fn short_run(pool_mode: Option<String>) {
    // The rest take long, and have tests of their own.
    let is_quick = |fault: &Fault| {
        !matches!(
            fault,
            Fault::FreezeGateway
                | Fault::KillBroker
                | Fault::SilenceBrokerLink
                | Fault::MemoryAlarm
        )
    };
    let kinds: Vec<_> = FAULTS.into_iter().filter(is_quick).collect();
    let plan = Plan {
        seed: 1,
        faults: kinds.len(),
        kinds,
        events: 2000,
        per_second: 40,
        is_cluster: false,
        pool_mode,
    };

    let (history, struck) = fault_run::run(&plan).await;

    let verdict = judge(&history);
    assert_eq!(verdict.failures(), [0; 5], "{verdict:?}");
    assert!(
        verdict.dead_letters > 0
            && struck
                .iter()
                .any(|each| each.fault == Fault::EmptyBroker && each.recovery.is_some())
    );
    assert_planted_failures_are_found(&history);
}

fn assert_planted_failures_are_found(history: &History) {
    let is_plain = |(serial, sent): &(&u64, &Sent)| {
        **serial < events::ORDERED_RANGE
            && **serial % 499 > 9
            && **serial % 20 > 10
            && matches!(sent, Sent::Accepted(_))
    };
    let Some((&serial, Sent::Accepted(id))) = history.sent.iter().find(is_plain) else { panic!() };
    let planted = |plant: &dyn Fn(&mut History)| {
        let mut history = history.clone();
        plant(&mut history);
        judge(&history)
    };

    let undelivered = planted(&|history| {
        history.attempts.values_mut().for_each(|all| all.retain(|each| each.id != *id))
    });
    assert_eq!(undelivered.lost, std::slice::from_ref(id));
    assert!(
        planted(&|history| drop(history.sent.insert(serial, Sent::Refused)))
            .unexpected
            .contains(id)
    );
    assert_eq!(
        planted(&|history| history.attempts.get_mut("push").unwrap()[0].payload.push(b' '))
            .altered
            .len(),
        1
    );
    let stale =
        planted(&|history| history.stored.get_mut(id).unwrap().status = "published".to_owned());
    assert_eq!(stale.wrong_status, std::slice::from_ref(id));

    // Two messages of one key, each handled just once.
    let ledger = &history.attempts["ordered-pull"];
    let is_single =
        |at: &usize| ledger.iter().filter(|each| each.id == ledger[*at].id).count() == 1;
    let next_of_its_key = |at: usize| {
        let next = (at + 1..ledger.len())
            .find(|next| ledger[*next].ordering_key == ledger[at].ordering_key);
        next.filter(is_single).map(|next| (at, next))
    };
    let (first, second) = (0..ledger.len()).filter(is_single).find_map(next_of_its_key).unwrap();
    type Plant<'a> = &'a dyn Fn(&mut Vec<Attempt>);
    let plants: [Plant; 3] =
        [&|ledger| ledger.swap(first, second), &|ledger| drop(ledger.remove(first)), &|ledger| {
            ledger[second].sequence = ledger[first].sequence
        }];
    for plant in plants {
        let verdict = planted(&|history| plant(history.attempts.get_mut("ordered-pull").unwrap()));
        assert_eq!(verdict.out_of_order, [ledger[second].id.clone()]);
    }
}
