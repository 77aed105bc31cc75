//! Finds the setting that would have shared the equal responses of a sample, and logs it.

use std::collections::{BTreeSet, HashMap};

use super::{
    inputs::{Input, Inputs, join_inputs},
    round::Sample,
};
use crate::{
    NearMiss,
    http::{
        header::classify::{HeaderClass, classify_header},
        identity::{Section, encode::PATH},
    },
    sync::Mutex,
    telemetry::{LOG_TARGET, compute_fingerprint},
};

/// Precedes a setting that ignores a credential, so that it does not compile if it is pasted. A sample
/// without signed-in users cannot show that their responses differ.
const CREDENTIAL_PLACEHOLDER: &str = "<first put the user's rights in the key>";

const MAX_WARNING_COUNT: usize = 64;

/// A layer that has seen more stops suggesting settings, because it cannot rule them out.
const MAX_COUNTEREXAMPLE_COUNT: usize = 256;

/// Requests that differ in more inputs than this are unrelated.
const MAX_DIFFERENCE_COUNT: usize = 32;

/// A path is logged only if this many requests had it, so that it is not one user's secret.
const MIN_SAMPLES_TO_LOG_PATH: usize = 4;

#[derive(Default)]
pub(in crate::http) struct Advisor(Mutex<Findings>);

#[derive(Default)]
struct Findings {
    /// The routes and settings that have been warned of.
    warnings: BTreeSet<(Option<Box<str>>, String)>,
    /// Those of all routes, because a setting applies to the whole layer.
    counterexamples: Vec<Counterexample>,
}

/// Two requests whose responses differed.
struct Counterexample {
    differences: BTreeSet<Input>,
    has_public_response: bool,
}

/// The inputs that kept equal responses apart, and what else the settings for them would ignore.
struct Suggestion {
    inputs: BTreeSet<Input>,
    /// Whether `share_public_responses` suffices for the headers and cookies.
    is_public: bool,
    covers_client: bool,
    covers_cookies: bool,
    covers_query: bool,
}

impl Advisor {
    /// Calls `count` for each cause that kept a sample from an equal response, and logs a warning if
    /// a setting would have shared only equal responses.
    pub(in crate::http) fn evaluate_round(
        &self,
        layer: &str,
        route: Option<Box<str>>,
        samples: &[Sample],
        count: &dyn Fn(NearMiss),
    ) {
        let inputs: Vec<_> = samples.iter().map(|sample| Inputs::new(&sample.identity)).collect();
        let (mut first_by_digest, mut candidates) = (HashMap::new(), BTreeSet::new());
        let (mut counterexamples, mut is_public) = (Vec::new(), true);
        let mut baseline = None;
        for (index, sample) in samples.iter().enumerate().filter(|(_, it)| !it.is_failure) {
            let first = *first_by_digest.entry(sample.digest).or_insert(index);
            let baseline = *baseline.get_or_insert(index);
            if first == index {
                let pair = [&samples[baseline], sample];
                counterexamples.extend(pair.iter().any(|it| it.audience.is_some()).then(|| {
                    Counterexample {
                        differences: inputs[baseline].find_differences(&inputs[index]),
                        has_public_response: pair.iter().any(|it| it.is_public),
                    }
                }));
            } else if sample.is_complete_success && sample.audience.is_some() {
                let differences = inputs[first].find_differences(&inputs[index]);
                let causes: Option<Vec<_>> = differences.iter().map(Input::get_cause).collect();
                let Some(mut causes) = causes else { continue };
                causes.dedup();
                causes.into_iter().for_each(count);
                if candidates.len() <= MAX_DIFFERENCE_COUNT
                    && differences.iter().all(|it| can_ignore(it, sample))
                {
                    is_public &=
                        sample.is_public && !differences.iter().any(|it| is_in_vary(it, sample));
                    candidates.extend(differences);
                }
            }
        }
        let suggestion = (!candidates.is_empty() && candidates.len() <= MAX_DIFFERENCE_COUNT)
            .then(|| Suggestion::new(candidates, is_public))
            .filter(|it| {
                it.has_loggable_names(&inputs) && !it.merges_different_responses(samples, &inputs)
            });

        let mut findings = self.0.lock();
        counterexamples.into_iter().for_each(|it| findings.add_counterexample(it));
        let Some(suggestion) = suggestion.filter(|it| findings.allows_suggestion(it)) else {
            return;
        };
        let has_credential = suggestion.inputs.iter().any(Input::is_credential) && !is_public;
        let prefix = if has_credential { CREDENTIAL_PLACEHOLDER } else { "" };
        let setting = format!("{prefix}{}", suggestion.format_settings());
        // Without a route, each setting is suggested once, however many paths need it.
        let warning =
            (route.clone(), if route.is_some() { String::new() } else { setting.clone() });
        if findings.warnings.len() >= MAX_WARNING_COUNT || !findings.warnings.insert(warning) {
            return;
        }
        drop(findings);
        let route = route.map(String::from).or_else(|| get_loggable_path(samples));
        let caution = match has_credential {
            true => {
                " One of the inputs looks like a credential: use a separate layer for this route, authenticate outside it, and put in the key all that the credential grants."
            }
            false => "",
        };
        tracing::warn!(
            target: LOG_TARGET,
            layer,
            route = route.as_deref().unwrap_or("unknown"),
            differences = join_inputs(&suggestion.inputs),
            %setting,
            sample_count = samples.len(),
            "concurrent requests made separate calls and got identical responses. If no response of any route \
             under this layer depends on the inputs in `differences`, `setting` would share them. A sample is \
             evidence, not proof: check with `dry_run()` first.{caution}",
        );
    }
}

impl Findings {
    fn add_counterexample(&mut self, mut added: Counterexample) {
        // Whatever ignores a set of inputs ignores any part of it, so a part errs towards silence.
        added.differences = added.differences.into_iter().take(MAX_DIFFERENCE_COUNT).collect();
        let is_implied = |known: &Counterexample| {
            known.has_public_response >= added.has_public_response
                && known.differences.is_subset(&added.differences)
        };
        let is_relevant = !added.differences.is_empty()
            && !added.differences.contains(&Input::Key)
            && !added.differences.contains(&Input::Body);
        if is_relevant
            && self.counterexamples.len() < MAX_COUNTEREXAMPLE_COUNT
            && !self.counterexamples.iter().any(is_implied)
        {
            self.counterexamples.push(added);
        }
    }

    fn allows_suggestion(&self, suggestion: &Suggestion) -> bool {
        let refutes = |known: &Counterexample| {
            known
                .differences
                .iter()
                .all(|input| suggestion.ignores_input(input, known.has_public_response))
        };
        self.counterexamples.len() < MAX_COUNTEREXAMPLE_COUNT
            && !self.counterexamples.iter().any(refutes)
    }
}

impl Suggestion {
    fn new(inputs: BTreeSet<Input>, is_public: bool) -> Self {
        Self {
            is_public: is_public && inputs.iter().any(|it| !matches!(it, Input::QueryParam(_))),
            covers_client: inputs.iter().any(|it| matches!(it, Input::Client(_))),
            covers_cookies: inputs.iter().any(requires_covering_cookies),
            covers_query: inputs.contains(&Input::QueryParam("".into())),
            inputs,
        }
    }

    /// Whether the settings would leave `input` out of the identity of a response.
    fn ignores_input(&self, input: &Input, is_public_response: bool) -> bool {
        match input {
            Input::Key | Input::Body => false,
            Input::QueryParam(_) => self.covers_query || self.inputs.contains(input),
            _ if self.is_public => is_public_response,
            Input::Client(_) => self.covers_client,
            Input::Cookie(_) if self.covers_cookies => true,
            Input::Cookie(_) | Input::Header(_) => self.inputs.contains(input),
        }
    }

    /// Whether two samples with different responses agree in every input that would still count.
    fn merges_different_responses(&self, samples: &[Sample], inputs: &[Inputs]) -> bool {
        let mut digests = HashMap::new();
        samples.iter().zip(inputs).filter(|(sample, _)| !sample.is_failure).any(
            |(sample, inputs)| {
                let remaining: Vec<_> =
                    inputs.0.iter().filter(|(input, _)| !self.ignores_input(input, true)).collect();
                *digests.entry(compute_fingerprint(remaining)).or_insert(sample.digest)
                    != sample.digest
            },
        )
    }

    /// A name that has had only one value may itself be a value, such as a token that ends in `=`.
    fn has_loggable_names(&self, inputs: &[Inputs]) -> bool {
        self.inputs.iter().filter(|input| input.has_free_name()).all(|input| {
            let mut values = inputs.iter().filter_map(|inputs| inputs.0.get(input));
            values.next().is_some_and(|first| values.any(|value| value != first))
        })
    }

    /// The calls of the layer's builder.
    fn format_settings(&self) -> String {
        let (mut headers, mut cookies, mut parameters) = (vec![], vec![], vec![]);
        for input in &self.inputs {
            match input {
                Input::QueryParam(name) if !self.covers_query => parameters.push(&**name),
                _ if self.is_public => {}
                Input::Header(name) => headers.push(&**name),
                Input::Cookie(name) if !self.covers_cookies => cookies.push(&**name),
                _ => {}
            }
        }
        headers.extend((self.covers_cookies && !self.is_public).then_some("cookie"));
        let flags = [
            ("share_public_responses", self.is_public),
            ("key_covers_client", self.covers_client && !self.is_public),
            ("key_covers_uri", self.covers_query),
        ];
        let lists = [
            ("key_covers", headers),
            ("ignore_cookies", cookies),
            ("ignore_query_params", parameters),
        ];
        let flags =
            flags.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| format!(".{name}()"));
        let lists = lists.into_iter().filter(|(_, names)| !names.is_empty());
        flags.chain(lists.map(|(setting, names)| format!(".{setting}({names:?})"))).collect()
    }
}

fn requires_covering_cookies(input: &Input) -> bool {
    matches!(input, Input::Cookie(name) if name.is_empty() || input.is_credential())
}

fn is_in_vary(input: &Input, sample: &Sample) -> bool {
    let header = match input {
        Input::Client(name) | Input::Header(name) => name,
        Input::Cookie(_) => "cookie",
        Input::QueryParam(_) | Input::Key | Input::Body => return false,
    };
    sample.vary.iter().any(|name| name == header.as_bytes())
}

/// Whether a setting can leave `input` out without contradicting the protocol or the response.
fn can_ignore(input: &Input, sample: &Sample) -> bool {
    match input {
        Input::Key | Input::Body => false,
        Input::QueryParam(_) => true,
        Input::Cookie(_) => !(requires_covering_cookies(input) && is_in_vary(input, sample)),
        Input::Client(_) => !is_in_vary(input, sample),
        Input::Header(name) => {
            let class = name.parse().map(|name| classify_header(&name));
            matches!(
                class,
                Ok(HeaderClass::Unknown | HeaderClass::Negotiation | HeaderClass::Baggage)
            ) && !is_in_vary(input, sample)
        }
    }
}

fn get_loggable_path(samples: &[Sample]) -> Option<String> {
    let head = samples.get(MIN_SAMPLES_TO_LOG_PATH - 1)?.identity.get_or_encode_head();
    let (_, path) =
        head.get_records(Section::Target, Section::Target).find(|it| it.0 == PATH.as_bytes())?;
    Some(path[..path.len().min(256)].escape_ascii().to_string())
}
