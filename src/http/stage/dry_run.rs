//! Forwards a request that could share, and reports what sharing would have done.

use std::{hash::Hash, mem, time::Duration};

use http::Response;
use tower::ServiceExt;

use super::ResponseFuture;
use crate::{
    Bypass, ResponseBody,
    event::{Counter, Event},
    flight::FlightContext as _,
    http::{
        ShareError,
        bounds::HttpService,
        cache_status::CacheOutcome,
        call::{HttpCall, IdentifiedRequest},
        diagnostics::{Sample, count_dry_run_results},
        output::{OutputKind, OutputParts},
    },
    policy::CallRecorder,
};

const MISMATCH_WARNING: &str = "dry run: a caller would have got a different response than its own call \
    gave it. The response depends on chance, on time, or on an input that the key and the settings leave out";

#[inline(never)]
pub(in crate::http) fn serve_request<
    S: HttpService<B>,
    K: Hash + Eq + Send + 'static,
    B: Send + 'static,
>(
    request: IdentifiedRequest<'_, S, K, B>,
) -> ResponseFuture<S, K, B> {
    let (context, labels) = (request.context.clone(), request.labels);
    let (key, mut call) = request.into_call();
    ResponseFuture::from_future(async move {
        let events = [
            Event::Increment(Counter::Requests),
            Event::Bypassed(Bypass::DryRun),
            Event::Increment(Counter::Calls),
        ];
        context.record_events(labels, events);
        let (shared, route) = (&context.options.shared, call.get_route(&context));
        let hash = call
            .info
            .grouping
            .compute_flight_hash(&call.info.identity, &context.options.identities.hasher);
        let epochs = (
            context.get_epoch(),
            call.find_last_writes(&context, &key, &call.info.identity).get_required_epoch(false),
        );
        drop(key);
        let reporter = context.clone();
        let report_results = move |samples: Vec<Sample>| {
            let (match_count, mismatch_count) = count_dry_run_results(&samples);
            for (counter, count) in
                [(Counter::DryRunMatches, match_count), (Counter::DryRunMismatches, mismatch_count)]
            {
                (0..count)
                    .for_each(|_| reporter.record_events(labels, [Event::Increment(counter)]));
            }
            if mismatch_count > 0 {
                let message = format!(
                    "{MISMATCH_WARNING} (route: {})",
                    route.as_deref().unwrap_or("unknown")
                );
                reporter
                    .options
                    .shared
                    .diagnostics
                    .dry_run_mismatch
                    .log_warning(reporter.telemetry.get_name(), &message);
            }
        };
        let (round, leader_guard) =
            shared.diagnostics.dry_run.join_flight(hash, epochs, Box::new(report_results));
        if leader_guard.is_some() {
            call.start_overlap_probe(&context, labels);
        }

        let HttpCall { service, request, mut info, .. } = *call;
        let kind = match service.oneshot(request).await.map(Response::into_parts) {
            Ok((head, body)) => OutputKind::Response(head, ResponseBody::from_inner(body)),
            Err(error) => OutputKind::Error(error),
        };
        drop(leader_guard);
        let near_miss_round = shared
            .diagnostics
            .near_misses
            .finish_probe(mem::take(&mut info.overlap_probe), &info.identity);
        let mut output = OutputParts::new(kind, info, CallRecorder::default(), &context);
        [round].into_iter().chain(near_miss_round).for_each(|round| output.add_to_round(round));
        match output.kind {
            OutputKind::Response(head, body) => {
                let mut response = Response::from_parts(head, body);
                context.options.annotate_response(
                    &mut response,
                    CacheOutcome::Bypassed,
                    Duration::ZERO,
                );
                Ok(response)
            }
            OutputKind::Error(error) => Err(error.keep()),
            _ => unreachable!("the inner service returns a response or an error"),
        }
    })
}
