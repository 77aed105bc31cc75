//! Borrowed futures, borrowed keys, and the outcome of a call.

use std::{borrow::Borrow, cell::Cell, future::ready};

use futures_util::future::join_all;
use tokio::join;
use tower::BoxError;
use tower_coalesce::{AfterWait, Cause, Role};

use super::*;

const NEVER: Duration = Duration::from_hours(1);

/// Calls `run_borrowed_by_ref` with a future that borrows `call_count`, and so is not `Send`.
fn run_borrowed<'a>(
    group: &'a NumberGroup,
    call_count: &'a Cell<u64>,
) -> LocalBoxFuture<'a, Outcome<u64, u64>> {
    let call = async || {
        call_count.update(|count| count + 1);
        load_value(Ok(call_count.get())).await
    };
    group.run_borrowed_by_ref("key", call).with_outcome().boxed_local()
}

/// The value, role and `is_shared` of a caller that was not cancelled, and when it ended.
fn summarize_outcome(
    (outcome, millis): (Option<Outcome<u64, u64>>, u64),
) -> (u64, Role, bool, u64) {
    let outcome = outcome.expect("the caller completes");
    (outcome.result.unwrap(), outcome.role, outcome.is_shared, millis)
}

#[tokio::test(start_paused = true)]
async fn borrowed_and_static_callers_join_each_others_flights() {
    let (group, call_count) = (NumberGroup::new(), Cell::new(0));
    let (leader, follower) = join!(
        run_between(0, NEVER, run_borrowed(&group, &call_count)),
        run_between(10, NEVER, run_static(&group, Ok(7))),
    );
    assert_eq!(summarize_outcome(leader), (1, Role::Leader, true, 100));
    assert_eq!(summarize_outcome(follower), (1, Role::Follower, true, 100));

    let (leader, follower) = join!(
        run_between(0, ms(50), run_static(&group, Ok(7))),
        run_between(10, NEVER, run_borrowed(&group, &call_count)),
    );
    assert_eq!(leader, (None, 50));
    // The dropped leader's call has continued.
    assert_eq!(summarize_outcome(follower), (7, Role::Follower, true, 100));
    assert_eq!(call_count.get(), 1);
}

#[tokio::test(start_paused = true)]
async fn exactly_one_follower_restarts_a_dropped_borrowed_call() {
    let (group, call_count) = (NumberGroup::new(), Cell::new(0));
    let followers = (0..50).map(|_| run_between(10, NEVER, run_borrowed(&group, &call_count)));
    let (_, followers) =
        join!(run_between(0, ms(50), run_borrowed(&group, &call_count)), join_all(followers));
    let followers: Vec<_> = followers.into_iter().map(summarize_outcome).collect();
    let count = |role| followers.iter().filter(|&&it| it == (2, role, true, 150)).count();
    assert_eq!((count(Role::Leader), count(Role::Follower), call_count.get()), (1, 49, 2));
}

#[tokio::test(start_paused = true)]
async fn abandoned_borrowed_call_is_dropped() {
    let (group, call_count) = (NumberGroup::new().finish_abandoned(NEVER), Cell::new(0));
    run_between(0, ms(50), run_borrowed(&group, &call_count)).await;
    let next = run_between(0, NEVER, run_borrowed(&group, &call_count)).await;
    assert_eq!(summarize_outcome(next), (2, Role::Leader, false, 100));
}

#[tokio::test(start_paused = true)]
async fn policies_apply_to_a_borrowed_call() {
    let (group, call_count) = (NumberGroup::new().call_timeout(ms(30)), Cell::new(0));
    let outcome = run_borrowed(&group, &call_count).await;
    assert_eq!(outcome.result, Err(Error::Layer(Cause::CallTimeout)));

    let (group, call_count) = (NumberGroup::new().hedge(ms(30), 2), Cell::new(0));
    join_all([(); 3].map(|()| run_borrowed(&group, &call_count))).await;
    assert_eq!(call_count.get(), 2);
}

#[tokio::test(start_paused = true)]
async fn leader_whose_follower_has_left_is_not_shared() {
    let group = NumberGroup::new().max_wait(ms(20), AfterWait::Fail);
    let (leader, follower) = join!(run_static(&group, Ok(1)), run_static(&group, Ok(2)));
    assert_eq!((leader.role, leader.is_shared), (Role::Leader, false));
    let timed_out = Err(Error::Layer(Cause::WaitTimeout));
    assert_eq!((follower.result, follower.role), (timed_out, Role::Follower));
}

struct Repository {
    name: String,
    group: Group<String, String, BoxError>,
}

impl Repository {
    async fn get_row(&self, key: &str) -> Result<String, Error<BoxError>> {
        self.group.run_borrowed(key.to_owned(), || self.load_row(key)).await?;
        self.group.run_by_ref(key, || async { Ok(String::new()) }).await?;
        self.group.run_borrowed_by_ref(key, || self.load_row(key)).await
    }

    async fn load_row(&self, key: &str) -> Result<String, BoxError> {
        sleep(ms(1)).await;
        Ok(format!("{}/{key}", self.name))
    }
}

/// A `BoxError` is the type with which the compiler most easily fails to prove `Send`.
#[tokio::test(start_paused = true)]
async fn future_that_borrows_self_can_be_spawned() {
    let repository = Repository { name: "users".to_owned(), group: Group::new() };
    let row = tokio::spawn(async move { repository.get_row("7").await }).await.unwrap();
    assert_eq!(row.unwrap(), "users/7");
}

thread_local! {
    static KEY_COPY_COUNT: Cell<u64> = const { Cell::new(0) };
}

/// The borrowed form of [`OwnedKey`], which counts its conversions.
#[derive(PartialEq, Eq, Hash)]
struct KeyRef(u64);

#[derive(PartialEq, Eq, Hash)]
struct OwnedKey(KeyRef);

impl Borrow<KeyRef> for OwnedKey {
    fn borrow(&self) -> &KeyRef {
        &self.0
    }
}

impl ToOwned for KeyRef {
    type Owned = OwnedKey;

    fn to_owned(&self) -> OwnedKey {
        KEY_COPY_COUNT.set(KEY_COPY_COUNT.get() + 1);
        OwnedKey(Self(self.0))
    }
}

impl Clone for OwnedKey {
    fn clone(&self) -> Self {
        self.0.to_owned()
    }
}

/// Runs 50 concurrent callers of one borrowed key, and returns how often the key was copied.
async fn count_key_copies(group: &Group<OwnedKey, u64, u64>) -> u64 {
    let callers = (0..50).map(|value| group.run_by_ref(&KeyRef(7), move || load_value(Ok(value))));
    assert_eq!(join_all(callers).await, vec![Ok(0); 50]);
    KEY_COPY_COUNT.take()
}

#[tokio::test(start_paused = true)]
async fn follower_does_not_copy_a_borrowed_key() {
    assert_eq!(count_key_copies(&Group::new()).await, 1);
}

#[tokio::test(start_paused = true)]
async fn forget_closes_the_flight_of_a_borrowed_key() {
    let (group, call_count) = (NumberGroup::new(), Cell::new(0));
    let after_forget = async {
        group.forget(&"key".to_owned());
        run_borrowed(&group, &call_count).await
    };
    let (first, second) = join!(run_borrowed(&group, &call_count), after_forget);
    assert_eq!((first.result, second.result), (Ok(1), Ok(2)));
    assert_eq!(group.run_borrowed("other".to_owned(), || ready(Ok(9))).await, Ok(9));
}

#[cfg(feature = "cache")]
mod cached {
    use tower_coalesce::cache::{Cache, Values};

    use super::*;

    fn create_cache() -> Cache<Values<u64>> {
        Cache::for_values(1 << 20, ms(1_000), |_| 0)
    }

    #[tokio::test(start_paused = true)]
    async fn hit_does_not_copy_a_borrowed_key() {
        let group = Group::new().cache(create_cache());
        // One copy is for the flight, and one for the entry.
        assert_eq!(count_key_copies(&group).await, 2);
        assert_eq!(count_key_copies(&group).await, 0);
    }

    #[tokio::test(start_paused = true)]
    async fn one_borrowed_caller_waits_for_the_refresh_and_the_others_get_the_entry() {
        let stale = (create_cache().stale_while_revalidate(NEVER), 1_000, Role::Stale);
        let ahead = (create_cache().refresh_ahead(0), 950, Role::Hit);
        for (cache, start, role) in [stale, ahead] {
            let (group, call_count) = (NumberGroup::new().cache(cache), Cell::new(0));
            run_borrowed(&group, &call_count).await;
            let run_at = |start| run_between(start, NEVER, run_borrowed(&group, &call_count));
            let (first, second, third) =
                join!(run_at(start), run_at(start + 1), run_at(start + 101));
            assert_eq!(summarize_outcome(first), (2, Role::Leader, false, start + 100));
            assert_eq!(summarize_outcome(second), (1, role, true, start + 1));
            assert_eq!(summarize_outcome(third), (2, Role::Hit, true, start + 101));
            assert_eq!(get_count(&group, Counter::Requests), 4);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn borrowed_refresh_that_times_out_returns_the_entry() {
        let cache = create_cache().stale_while_revalidate(NEVER).refresh_timeout(ms(30));
        let (group, call_count) = (NumberGroup::new().cache(cache), Cell::new(1));
        group.insert_value("key".to_owned(), 1);
        let refresh = run_between(1_000, NEVER, run_borrowed(&group, &call_count)).await;
        assert_eq!(summarize_outcome(refresh), (1, Role::Stale, true, 1_030));
        assert_eq!(get_count(&group, Counter::Timeouts), 1);

        // Without an entry to return, the caller keeps waiting.
        let (refresh, _) = join!(
            run_between(1_000, NEVER, run_borrowed(&group, &call_count)),
            run_between(1_010, NEVER, async { group.forget_value_if("key", |_| true) }),
        );
        assert_eq!(summarize_outcome(refresh), (3, Role::Leader, false, 1_100));
    }

    #[tokio::test(start_paused = true)]
    async fn restarted_call_is_skipped_if_the_cache_has_been_filled() {
        let (group, call_count) = (NumberGroup::new().cache(create_cache()), Cell::new(0));
        let (_, follower, _) = join!(
            run_between(0, ms(50), run_borrowed(&group, &call_count)),
            run_between(10, NEVER, run_borrowed(&group, &call_count)),
            run_between(20, NEVER, async { group.insert_value("key".to_owned(), 7) }),
        );
        assert_eq!((summarize_outcome(follower), call_count.get()), ((7, Role::Hit, true, 50), 1));
    }
}
