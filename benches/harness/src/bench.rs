//! The command line and the rounds.

use std::{
    fs,
    path::PathBuf,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use clap::Parser;

use crate::{
    drive::TOTAL_OPERATION_COUNT,
    markdown,
    results::{Goal, Measurement, Role, Row, Table},
};

const ROUND_COUNT: usize = 15;

/// Runs one section of the benchmarks and prints its tables as Markdown.
#[derive(Parser)]
struct Options {
    /// Runs only the rows whose table title and name, together, hold all these words.
    filter: Vec<String>,
    /// Runs one short round, to check that everything works. Its figures mean nothing.
    #[arg(long)]
    quick: bool,
    /// Runs only the contender with this column heading, over and over, for a profiler.
    /// Its figure includes the row's bare work.
    #[arg(long = "loop", value_name = "CONTENDER")]
    looped: Option<String>,
    /// How long `--loop` stays on each row.
    #[arg(long, default_value_t = 5, requires = "looped")]
    seconds: u64,
    /// Also writes the results as JSON, for the chart.
    #[arg(long, value_name = "FILE", conflicts_with = "looped")]
    json: Option<PathBuf>,
}

/// Takes one sample, in about the time that it is given.
pub type Sampler = Box<dyn FnMut(Duration) -> f64>;

/// One contender in one row.
pub struct Entry {
    name: String,
    role: Role,
    sampler: Sampler,
}

impl Entry {
    pub fn new(name: &str, role: Role, sampler: impl FnMut(Duration) -> f64 + 'static) -> Self {
        Self { name: name.into(), role, sampler: Box::new(sampler) }
    }

    /// A contender with bare work of its own, which is measured beside it and subtracted.
    pub fn with_baseline(name: &str, role: Role, mut bare: Sampler, mut sampler: Sampler) -> Self {
        Self::new(name, role, move |time| {
            // The allocator first consolidates what a much larger contender has just freed.
            let _warm_up = bare(Duration::ZERO);
            sampler(time) - bare(time)
        })
    }
}

/// One run of a section.
pub struct Bench {
    options: Options,
    tables: Vec<Table>,
}

impl Bench {
    /// Reads the command line and runs `section`.
    pub fn main(section: impl FnOnce(&mut Self)) {
        let mut bench = Self { options: Options::parse(), tables: Vec::new() };
        section(&mut bench);
        if let Some(path) = &bench.options.json {
            let json = serde_json::to_string_pretty(&bench.tables).expect("tables are plain data");
            fs::write(path, json).expect("the results file is writable");
        }
    }

    /// Measures and prints the rows that `rows` adds. Each sample takes about `sample_time`.
    pub fn add_table(
        &mut self,
        title: &str,
        unit: &str,
        sample_time: Duration,
        rows: impl FnOnce(&mut TableRun<'_>),
    ) {
        let table = Table { title: title.into(), unit: unit.into(), rows: Vec::new() };
        let mut run = TableRun { options: &self.options, sample_time, table };
        rows(&mut run);
        if !run.table.rows.is_empty() {
            println!("{}", markdown::render_table(&run.table));
            self.tables.push(run.table);
        }
    }
}

/// A table that is being measured.
pub struct TableRun<'a> {
    options: &'a Options,
    sample_time: Duration,
    table: Table,
}

impl TableRun<'_> {
    /// Measures a row. `entries` runs only if the filter lets the row through.
    pub fn add_row(&mut self, name: &str, goal: Goal, entries: impl FnOnce() -> Vec<Entry>) {
        let label = format!("{}: {name}", self.table.title);
        let lowercase = label.to_lowercase();
        if !self.options.filter.iter().all(|word| lowercase.contains(&word.to_lowercase())) {
            return;
        }
        match &self.options.looped {
            Some(contender) => self.sample_repeatedly(&label, contender, entries()),
            None => {
                eprintln!("{label}");
                let figures = self.sample_interleaved(entries());
                self.table.rows.push(Row::evaluate_goal(name, goal, figures));
            }
        }
    }

    fn sample_interleaved(&self, mut entries: Vec<Entry>) -> Vec<Measurement> {
        let short = self.sample_time / 4;
        let (rounds, time) =
            if self.options.quick { (1, short) } else { (ROUND_COUNT, self.sample_time) };
        if !self.options.quick {
            for entry in &mut entries {
                let _warm_up = (entry.sampler)(short);
            }
        }
        let mut samples = vec![Vec::new(); entries.len()];
        for round in 0..rounds {
            // Each round starts with another contender, so that none always goes first.
            for position in 0..entries.len() {
                let index = (round + position) % entries.len();
                samples[index].push((entries[index].sampler)(time));
            }
        }
        (entries.into_iter().zip(samples))
            .map(|(entry, samples)| Measurement::new(entry.name, entry.role, samples))
            .collect()
    }

    fn sample_repeatedly(&self, label: &str, contender: &str, entries: Vec<Entry>) {
        let Some(mut entry) = entries.into_iter().find(|entry| entry.name == contender) else {
            return eprintln!("{label} has no contender named {contender}");
        };
        let end = Instant::now() + Duration::from_secs(self.options.seconds);
        let mut samples = vec![(entry.sampler)(self.sample_time)];
        while Instant::now() < end {
            samples.push((entry.sampler)(self.sample_time));
        }
        let median = Measurement::new(entry.name, entry.role, samples).median;
        let operation_count = TOTAL_OPERATION_COUNT.swap(0, Relaxed);
        println!("{label}: {contender}: {median:.1} ({operation_count} operations)");
    }
}
