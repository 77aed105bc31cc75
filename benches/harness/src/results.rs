//! What was measured, and how it compares with the goals.

use std::iter;

use serde::{Deserialize, Serialize};

/// The role of an implementation in its row.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// The work with no coalescing. Its sample is subtracted from the others of each round.
    Bare,
    /// Shown for scale only.
    Context,
    /// The best of these is what ratios refer to.
    Reference,
    /// Held to the goal.
    Subject,
}

impl Role {
    /// The role at `index` in a row whose first contender is the reference for the rest.
    pub fn against_first(index: usize) -> Self {
        if index == 0 { Self::Reference } else { Self::Subject }
    }
}

/// What each subject of a row should reach.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Goal {
    /// A cost of at most this multiple of the lowest reference.
    AtMost(f64),
    /// A rate of at least this multiple of the highest reference.
    AtLeast(f64),
    /// As `AtMost`, where the reference is this crate with a smaller input.
    Flat(f64),
    /// A figure of at most this, whatever the references do.
    Limit(f64),
    /// No goal. Ratios refer to the lowest reference.
    Cost,
    /// No goal. Ratios refer to the highest reference.
    Rate,
}

impl Goal {
    /// The goal against peers in process.
    pub const HALF: Self = Self::AtMost(0.5);
}

#[derive(Serialize, Deserialize)]
pub struct Table {
    pub title: String,
    pub unit: String,
    pub rows: Vec<Row>,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    pub goal: Goal,
    pub figures: Vec<Measurement>,
}

#[derive(Serialize, Deserialize)]
pub struct Measurement {
    pub contender: String,
    pub role: Role,
    /// One for each round, as measured.
    pub samples: Vec<f64>,
    /// The median of the samples, each less the bare contender's in its round.
    pub median: f64,
    /// The median of a subject's ratios to the best reference, one for each round.
    pub ratio: Option<f64>,
    /// Whether a subject reached the goal.
    pub met: Option<bool>,
}

impl Measurement {
    pub(crate) fn new(contender: String, role: Role, samples: Vec<f64>) -> Self {
        let median = compute_median(samples.iter().copied());
        Self { contender, role, median, samples, ratio: None, met: None }
    }
}

impl Row {
    /// Differences and ratios are taken within each round, because the machine's speed drifts.
    pub(crate) fn evaluate_goal(name: &str, goal: Goal, mut figures: Vec<Measurement>) -> Self {
        let bare = figures.iter().find(|it| it.role == Role::Bare).map(|it| it.samples.clone());
        let subtract_bare = |figure: &Measurement| -> Vec<f64> {
            let bare_samples = bare.iter().flatten().chain(iter::repeat(&0.0));
            figure.samples.iter().zip(bare_samples).map(|(sample, bare)| sample - bare).collect()
        };
        for figure in figures.iter_mut().filter(|figure| figure.role != Role::Bare) {
            figure.median = compute_median(subtract_bare(figure));
        }
        let references = figures.iter().filter(|figure| figure.role == Role::Reference);
        let compare = |a: &&Measurement, b: &&Measurement| a.median.total_cmp(&b.median);
        let best = match goal {
            Goal::AtMost(_) | Goal::Flat(_) | Goal::Cost => references.min_by(compare),
            Goal::AtLeast(_) | Goal::Rate => references.max_by(compare),
            Goal::Limit(_) => None,
        };
        // Noise can put a reference below the bare work, and then a ratio means nothing.
        let best = best.filter(|best| best.median > 0.0).map(subtract_bare);
        for figure in figures.iter_mut().filter(|figure| figure.role == Role::Subject) {
            figure.ratio = best.as_ref().map(|best| {
                let pairs = subtract_bare(figure).into_iter().zip(best);
                compute_median(pairs.map(|(own, best)| own / best.max(f64::MIN_POSITIVE)))
            });
            figure.met = match goal {
                Goal::AtMost(max) | Goal::Flat(max) => {
                    Some(figure.ratio.is_some_and(|ratio| ratio <= max))
                }
                Goal::AtLeast(min) => Some(figure.ratio.is_some_and(|ratio| ratio >= min)),
                Goal::Limit(max) => Some(figure.median <= max),
                Goal::Cost | Goal::Rate => None,
            };
        }
        Self { name: name.into(), goal, figures }
    }
}

fn compute_median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut sorted = Vec::from_iter(values);
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn evaluate_subject(goal: Goal, figures: &[(Role, &[f64])]) -> (Option<f64>, Option<bool>) {
        let figures = (figures.iter())
            .map(|&(role, samples)| Measurement::new(String::new(), role, samples.to_vec()))
            .collect();
        let subject = Row::evaluate_goal("", goal, figures).figures.pop().unwrap();
        (subject.ratio, subject.met)
    }

    #[test]
    fn a_cost_is_the_median_above_bare_against_the_cheapest_reference() {
        let figures: [(Role, &[f64]); 4] = [
            (Role::Bare, &[10.0; 3]),
            (Role::Reference, &[410.0; 3]),
            (Role::Reference, &[110.0; 3]),
            (Role::Subject, &[900.0, 20.0, 70.0]),
        ];
        assert_eq!(evaluate_subject(Goal::AtMost(0.5), &figures), (Some(0.6), Some(false)));
    }

    #[test]
    fn a_slow_round_does_not_change_the_ratio() {
        // The machine runs at half speed from the middle of the second round.
        let figures: [(Role, &[f64]); 2] =
            [(Role::Reference, &[100.0, 200.0, 200.0]), (Role::Subject, &[100.0, 100.0, 200.0])];
        assert_eq!(evaluate_subject(Goal::AtMost(0.5), &figures), (Some(1.0), Some(false)));
    }

    #[test]
    fn a_rate_is_compared_with_the_fastest_reference_and_not_the_context() {
        let figures: [(Role, &[f64]); 4] = [
            (Role::Context, &[100.0]),
            (Role::Reference, &[20.0]),
            (Role::Reference, &[40.0]),
            (Role::Subject, &[80.0]),
        ];
        assert_eq!(evaluate_subject(Goal::AtLeast(2.0), &figures), (Some(2.0), Some(true)));
    }
}
