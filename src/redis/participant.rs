//! One process's part in one flight of the fleet: it acquires the lease or waits for the result.
//!
//! A participant is a task of its own, from its first command to its last. So a caller that is
//! dropped never abandons a command whose reply may grant a lease.

use std::{pin::pin, time::Duration};

use bytes::Bytes;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use super::{
    client::{Client, Health},
    config::FleetConfig,
    lease::{Lease, Publication},
    namespace::RedisKey,
    notifications::Subscription,
    script::{AcquireReply, Outcome, ScriptArgs, ScriptCommand},
};

/// How often a waiter polls, in case a notification was lost.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The largest result that passes through the script. A larger one is uploaded only if a process
/// waits for it, and to a key of its own, because Lua copies and hashes every string.
const MAX_INLINE_SIZE: usize = 16 << 10;

/// Which calls a participant joins, and how long it waits. A duration may be `Duration::MAX`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WaitLimits {
    /// The call must have started after this: the last write that the callers must see or, for
    /// strict freshness, their arrival.
    pub(super) started_after: Option<Instant>,
    /// How long to wait before making a local call. An older call is not joined.
    pub(super) extra_call_delay: Duration,
    /// How long to wait before failing, if Redis then confirms that the call is still running. An
    /// older call is not joined.
    pub(super) call_timeout: Duration,
}

#[cfg_attr(test, derive(Debug))]
pub(super) enum AcquireResult {
    /// Make the call for the fleet.
    Lease(Lease),
    /// Use what another process has published.
    Published(Bytes),
    /// Make the call for this process only.
    Fallback(FallbackReason),
    /// The holder has exceeded [`WaitLimits::call_timeout`].
    TimedOut,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FallbackReason {
    /// Redis is down, slow or out of memory.
    Unavailable,
    /// The holder's result is unshareable or too large, or Redis had no memory for it.
    NoResult,
    /// The holder is alive, but has published nothing within [`WaitLimits::extra_call_delay`].
    WaitTimeout,
}

/// Sends the [`AcquireResult`] to `caller`, and then ends the lease or the wait in Redis.
pub(super) async fn run_participant(
    client: &Client,
    config: FleetConfig,
    key: RedisKey,
    limits: WaitLimits,
    mut caller: oneshot::Sender<AcquireResult>,
) {
    let subscription = client.notifications.create_subscription();
    let mut participant = Participant { client, config, key, subscription, flight_id: Vec::new() };
    match participant.acquire_or_wait(limits, &mut caller).await {
        WaitResult::Lead { is_takeover } => {
            let (lease, publication) = Lease::new(is_takeover, config.max_result_size);
            // If the caller is gone, this drops the lease, which releases it.
            _ = caller.send(AcquireResult::Lease(lease));
            participant.renew_until_complete(publication).await;
        }
        WaitResult::Complete(result) => _ = caller.send(result),
        WaitResult::NeedsRelease(result) => {
            _ = caller.send(result);
            participant.release_flight().await;
        }
    }
}

struct Participant<'a> {
    client: &'a Client,
    config: FleetConfig,
    key: RedisKey,
    subscription: Subscription<'a>,
    /// The flight that it leads or follows. Empty at first.
    flight_id: Vec<u8>,
}

enum WaitResult {
    Lead {
        is_takeover: bool,
    },
    /// Redis has removed the participant.
    Complete(AcquireResult),
    /// Redis may still list it as a waiter, or as the owner if a reply is outstanding.
    NeedsRelease(AcquireResult),
}

impl Participant<'_> {
    async fn acquire_or_wait(
        &mut self,
        limits: WaitLimits,
        caller: &mut oneshot::Sender<AcquireResult>,
    ) -> WaitResult {
        let (client, timeout) = (self.client, self.config.timeout);
        let acquire = ScriptCommand::Acquire {
            started_after: limits.started_after,
            max_age: limits.extra_call_delay.min(limits.call_timeout),
            max_size: self.config.max_result_size,
        };
        let fall_back = |reason| WaitResult::NeedsRelease(AcquireResult::Fallback(reason));
        let mut status = client.status.subscribe();
        let arrived_at = Instant::now();
        // `call_timeout` counts from here, so that the latency of Redis fails no request.
        let mut joined_at = None;
        loop {
            let remaining_lease = match client
                .query_or_suspend(self.get_args(), acquire, timeout)
                .await
            {
                Some(AcquireReply::Wait { flight_id, remaining_lease }) => {
                    self.flight_id = flight_id;
                    remaining_lease
                }
                Some(AcquireReply::Lead { flight_id, is_takeover }) => {
                    self.flight_id = flight_id;
                    return WaitResult::Lead { is_takeover };
                }
                Some(AcquireReply::Inline(result)) => {
                    return WaitResult::Complete(AcquireResult::Published(result));
                }
                Some(AcquireReply::Stored { key, size }) => {
                    return WaitResult::NeedsRelease(self.download_result(&key, size).await);
                }
                Some(AcquireReply::NoResult) => {
                    return WaitResult::Complete(AcquireResult::Fallback(FallbackReason::NoResult));
                }
                None => return fall_back(FallbackReason::Unavailable),
            };
            let wait_duration = joined_at.get_or_insert_with(Instant::now).elapsed();
            let Some(remaining_timeout) = limits.call_timeout.checked_sub(wait_duration) else {
                return WaitResult::NeedsRelease(AcquireResult::TimedOut);
            };
            tokio::select! {
                biased;
                () = caller.closed() => return fall_back(FallbackReason::WaitTimeout),
                () = self.subscription.wait_for_notification() => {}
                () = sleep(limits.extra_call_delay.saturating_sub(arrived_at.elapsed())) => {
                    return fall_back(FallbackReason::WaitTimeout);
                }
                // A notification may have been lost with the connection.
                _ = status.changed() => {}
                () = sleep(remaining_lease.min(remaining_timeout).min(POLL_INTERVAL)) => {}
            }
            if client.get_health() == Health::Down {
                return fall_back(FallbackReason::Unavailable);
            }
        }
    }

    async fn download_result(&self, key: &[u8], size: u64) -> AcquireResult {
        if size > self.config.max_result_size as u64 {
            return AcquireResult::Fallback(FallbackReason::NoResult);
        }
        let command = redis::cmd("GET").arg(key).take();
        let reply: Option<Option<Vec<u8>>> = tokio::select! {
            biased;
            reply = self.client.send_transfer(&command, self.config.get_transfer_timeout()) => reply,
            () = self.client.wait_for_health(Health::Down) => None,
        };
        match reply {
            Some(Some(result)) => AcquireResult::Published(result.into()),
            // It has expired or was evicted.
            Some(None) => AcquireResult::Fallback(FallbackReason::NoResult),
            None => AcquireResult::Fallback(FallbackReason::Unavailable),
        }
    }

    async fn renew_until_complete(&self, publication: oneshot::Receiver<Publication>) {
        let mut renewals = pin!(self.renew_until_lost());
        let publication = tokio::select! {
            biased;
            publication = publication => publication,
            () = &mut renewals => return,
        };
        let outcome = match publication {
            Ok(Publication::Result(result)) if result.len() > MAX_INLINE_SIZE => {
                return self.publish_large_result(result, renewals).await;
            }
            Ok(Publication::Result(ref result)) => Outcome::Inline(result),
            Ok(Publication::Unshareable) => Outcome::Unshareable,
            Ok(Publication::Failed) => Outcome::Failed,
            Err(_lease_dropped) => return self.release_flight().await,
        };
        self.send_command(ScriptCommand::Publish(outcome)).await;
    }

    async fn renew_until_lost(&self) {
        loop {
            sleep(self.config.lease / 3).await;
            if self.send_command(ScriptCommand::Renew).await == Some(false) {
                return;
            }
        }
    }

    /// `renewals` keeps the lease during the upload.
    async fn publish_large_result(&self, result: Bytes, renewals: impl Future<Output = ()>) {
        if self.send_command(ScriptCommand::Close).await == Some(false) {
            return;
        }
        let participant_id = self.subscription.get_participant_id();
        let key = self.key.with_suffix(&format!("result:{participant_id}"));
        // The capacity keeps the arguments after `result` from reallocating the buffer.
        let mut upload = redis::Cmd::with_capacity(5, key.len() + result.len() + 32);
        upload
            .arg("SET")
            .arg(&key)
            .arg(&result[..])
            .arg("PX")
            .arg(2 * self.config.lease.as_millis());
        // The client copies the command once more, and can reuse this memory for that.
        let size = result.len();
        drop(result);
        let reply: Option<()> = tokio::select! {
            biased;
            reply = self.client.send_transfer(&upload, self.config.get_transfer_timeout()) => reply,
            () = renewals => return,
        };
        let outcome = match reply {
            Some(()) => Outcome::Stored { key: &key, size },
            None => Outcome::Failed,
        };
        if self.send_command(ScriptCommand::Publish(outcome)).await == Some(false) {
            self.delete_result(key.as_bytes()).await;
        }
    }

    async fn release_flight(&self) {
        let reply = self.client.query_best_effort(self.get_args(), ScriptCommand::Release).await;
        if let Some(unused_key) = Option::<Option<Vec<u8>>>::flatten(reply) {
            self.delete_result(&unused_key).await;
        }
    }

    /// If this fails, the result expires.
    async fn delete_result(&self, key: &[u8]) {
        let command = redis::cmd("UNLINK").arg(key).take();
        self.client.send_transfer::<()>(&command, self.config.get_transfer_timeout()).await;
    }

    async fn send_command(&self, command: ScriptCommand<'_>) -> Option<bool> {
        self.client.query_best_effort(self.get_args(), command).await
    }

    fn get_args(&self) -> ScriptArgs<'_> {
        ScriptArgs {
            key: &self.key,
            participant_id: self.subscription.get_participant_id(),
            lease: self.config.lease,
            flight_id: &self.flight_id,
        }
    }
}
