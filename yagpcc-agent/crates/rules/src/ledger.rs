//! Remembers what each rule has done to each statement or transaction, so that it does it once.

use std::time::Duration;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use yagpcc_model::{SessionKey, Timestamp};
use yagpcc_store::{LiveSession, Store};

const FIRST_RETRY_PAUSE: Duration = Duration::from_millis(400);
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(30);
/// A mark is forgotten once this many sweeps in a row have not found its subject. A new agent, or a new level, takes a
/// while to find the sessions again.
const MAX_MISSED_SWEEPS: u32 = 12;

/// The part of a session's life that a rule hits once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Episode {
    Statement { ccnt: i32, began: Timestamp },
    Transaction { began: Timestamp },
}

impl Episode {
    fn is_going_on(self, session: &LiveSession) -> bool {
        match self {
            Self::Statement { ccnt, began } => session
                .stack
                .first()
                .is_some_and(|it| it.key.ccnt == ccnt || it.activity_start == Some(began)),
            Self::Transaction { began } => session
                .activity
                .as_ref()
                .is_some_and(|row| row.transaction_start.or(row.state_change) == Some(began)),
        }
    }
}

/// One rule and one episode.
#[derive(Clone, Copy, Debug)]
pub struct MarkKey {
    /// The rule's [identity](crate::Rule::identity).
    pub rule: u64,
    pub session: SessionKey,
    pub episode: Episode,
}

/// How far a rule has got with an episode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Its action is being carried out.
    Acting,
    /// Its action has touched nothing, and is tried again from this time if the conditions still hold.
    RetryAt(Timestamp),
    /// It has notified of an upper estimate, and acts if it gets figures that prove its conditions.
    Withheld,
    /// Its profile is being taken. An agent that stops meanwhile leaves the next to take another.
    Profiling,
    Finished,
}

#[derive(Debug)]
pub struct Mark {
    rule: u64,
    episode: Episode,
    pub progress: Progress,
    attempts: u32,
    /// Whether a hit has told that the action fails.
    pub has_failed: bool,
    /// Whether an earlier agent made it.
    is_inherited: bool,
    last_met: Timestamp,
    missed_sweeps: u32,
}

impl Mark {
    const fn new(rule: u64, episode: Episode, progress: Progress, now: Timestamp) -> Self {
        Self {
            rule,
            episode,
            progress,
            attempts: 0,
            has_failed: false,
            is_inherited: false,
            last_met: now,
            missed_sweeps: 0,
        }
    }

    fn has_key(&self, key: &MarkKey) -> bool {
        self.rule == key.rule
            && match (self.episode, key.episode) {
                // An agent that was killed may have left the next to give the statement another key.
                (
                    Episode::Statement { ccnt, began },
                    Episode::Statement { ccnt: other_ccnt, began: other_began },
                ) => ccnt == other_ccnt || (self.is_inherited && began == other_began),
                (own, other) => own == other,
            }
    }

    /// Has the action tried again, after a longer pause each time.
    pub fn retry_later(&mut self, now: Timestamp) {
        let pause = FIRST_RETRY_PAUSE.saturating_mul(1 << self.attempts.min(16)).min(MAX_RETRY_PAUSE);
        self.attempts += 1;
        self.progress = Progress::RetryAt(now.plus_nanos(pause.as_nanos().try_into().unwrap_or(u64::MAX)));
    }
}

#[derive(Serialize, Deserialize)]
pub struct SavedMark {
    rule: u64,
    tmid: i32,
    ssid: i32,
    /// A transaction has none.
    ccnt: Option<i32>,
    began: i64,
    is_withheld: bool,
}

#[derive(Default)]
pub struct Ledger(HashMap<SessionKey, Vec<Mark>>);

impl Ledger {
    fn get(&self, key: &MarkKey) -> Option<&Mark> {
        self.0.get(&key.session)?.iter().find(|mark| mark.has_key(key))
    }

    /// Sets a mark's progress, and makes the mark if there is none.
    pub fn set(&mut self, key: &MarkKey, progress: Progress, now: Timestamp) -> &mut Mark {
        let marks = self.0.entry(key.session).or_default();
        let index = marks.iter().position(|mark| mark.has_key(key)).unwrap_or_else(|| {
            marks.push(Mark::new(key.rule, key.episode, progress, now));
            marks.len() - 1
        });
        marks[index].progress = progress;
        &mut marks[index]
    }

    /// Whether a rule has yet to act. `is_proven` says that none of its figures is an upper estimate.
    pub fn is_due(&self, key: &MarkKey, is_proven: bool, now: Timestamp) -> bool {
        match self.get(key).map(|mark| mark.progress) {
            None => true,
            // After a step back of the clock, the time can be far ahead.
            Some(Progress::RetryAt(time)) => time <= now || time.since(now) > MAX_RETRY_PAUSE,
            Some(Progress::Withheld) => is_proven,
            Some(Progress::Acting | Progress::Profiling | Progress::Finished) => false,
        }
    }

    /// Whether some rule's action on a session is being carried out.
    pub fn is_acting_on(&self, session: SessionKey) -> bool {
        self.0.get(&session).is_some_and(|marks| marks.iter().any(|mark| mark.progress == Progress::Acting))
    }

    pub fn note_met(&mut self, key: &MarkKey, now: Timestamp) {
        if let Some(mark) =
            self.0.get_mut(&key.session).and_then(|marks| marks.iter_mut().find(|mark| mark.has_key(key)))
        {
            mark.last_met = now;
            mark.missed_sweeps = 0;
        }
    }

    /// When a survey last found that a marked rule's conditions hold.
    pub fn last_met(&self, key: &MarkKey) -> Option<Timestamp> {
        self.get(key).map(|mark| mark.last_met)
    }

    /// Forgets the marks of episodes that have been over for a while.
    pub fn sweep(&mut self, store: &Store) {
        self.0.retain(|&key, marks| {
            let session = store.session(key);
            marks.retain_mut(|mark| {
                let is_going_on = session.is_some_and(|session| mark.episode.is_going_on(session));
                mark.missed_sweeps = if is_going_on { 0 } else { mark.missed_sweeps + 1 };
                mark.missed_sweeps <= MAX_MISSED_SWEEPS
            });
            !marks.is_empty()
        });
    }

    /// The marks that the next agent needs. What has not been done yet is left for it to do.
    pub fn save(&self) -> Vec<SavedMark> {
        let all = self.0.iter().flat_map(|(session, marks)| marks.iter().map(move |mark| (session, mark)));
        let lasting =
            all.filter(|(_, mark)| matches!(mark.progress, Progress::Finished | Progress::Withheld));
        let saved = lasting.map(|(session, mark)| {
            let (ccnt, began) = match mark.episode {
                Episode::Statement { ccnt, began } => (Some(ccnt), began),
                Episode::Transaction { began } => (None, began),
            };
            let is_withheld = mark.progress == Progress::Withheld;
            SavedMark {
                rule: mark.rule,
                tmid: session.epoch,
                ssid: session.id,
                ccnt,
                began: began.0,
                is_withheld,
            }
        });
        saved.collect()
    }

    pub fn restore(saved: Vec<SavedMark>, now: Timestamp) -> Self {
        let mut ledger = Self::default();
        for saved in saved {
            let began = Timestamp(saved.began);
            let episode =
                saved.ccnt.map_or(Episode::Transaction { began }, |ccnt| Episode::Statement { ccnt, began });
            let progress = if saved.is_withheld { Progress::Withheld } else { Progress::Finished };
            let mark = Mark { is_inherited: true, ..Mark::new(saved.rule, episode, progress, now) };
            ledger.0.entry(SessionKey { id: saved.ssid, epoch: saved.tmid }).or_default().push(mark);
        }
        ledger
    }
}
