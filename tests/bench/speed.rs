//! Berth beside plain Docker, in one run, on one image, with default settings. `just bench WORD` runs only
//! the rows whose names contain WORD.

mod crowd;
mod measure;
#[path = "../e2e/support/mod.rs"]
pub mod support;
mod work;

use measure::Row;
use support::Berth;
use work::Bench;

type Measure = fn(&Bench) -> Vec<Row>;

const WORK: [(&str, Measure); 10] = [
    ("cold", Bench::cold_open),
    ("warm", Bench::warm_open),
    ("exec", Bench::exec),
    ("bulk", Bench::bulk_output),
    ("terminal", Bench::terminal_output),
    ("copy", Bench::copy),
    ("events", Bench::events),
    ("repository", Bench::open_repository),
    ("recovery", Bench::actor_recovery),
    ("crowd", Bench::crowd),
];

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    // It has no pool, so that the cold rows are cold and no standby is made while another row is timed.
    let berth = Berth::start();
    let bench = Bench { image: berth.busybox_image(), berth };
    println!("| Work | Berth | Baseline | Its time | Times as fast |\n| --- | --- | --- | --- | --- |");
    for (name, measure) in WORK {
        if wanted.is_empty() || wanted.iter().any(|word| name.contains(word)) {
            measure(&bench).iter().for_each(|row| println!("{row}"));
        }
    }
}
