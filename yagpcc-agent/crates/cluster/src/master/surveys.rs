//! Passes questions about a host's processes to its agent, which waits for them on the stream `Surveys`.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, mpsc, oneshot},
    time::timeout,
};
use tonic::Status;
use yagpcc_proto::{
    GpPidProcInfo, SegmentProcess,
    cluster::v1::{SurveyAnswer, SurveyOrder, SurveyQuestion, SurveyRequest},
};

use super::agent::Master;
use crate::protocol::answer_survey;

/// How long an agent's request is held while nobody asks. It is half of what the agent waits for an answer.
const MAX_IDLE_WAIT: Duration = Duration::from_secs(10);

/// How long a host has to answer, with the wait for earlier questions.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

/// The most questions that wait for one host. Any more go unanswered.
const MAX_WAITING: usize = 16;

/// How much is read of each process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessDetail {
    Whole,
    /// Only its memory and its temporary files.
    Brief,
}

#[derive(Debug)]
struct WaitingQuestion {
    question: SurveyQuestion,
    reply: oneshot::Sender<SurveyAnswer>,
}

/// The end of the queue that the host's stream reads.
#[derive(Debug)]
struct AgentEnd {
    questions: mpsc::Receiver<WaitingQuestion>,
    /// Where the answer to the question that the agent has in hand goes.
    reply: Option<oneshot::Sender<SurveyAnswer>>,
}

impl AgentEnd {
    /// Waits for a question whose asker has not given up.
    async fn next_question(&mut self) -> Option<SurveyQuestion> {
        loop {
            let WaitingQuestion { question, reply } = self.questions.recv().await?;
            if !reply.is_closed() {
                self.reply = Some(reply);
                return Some(question);
            }
        }
    }
}

/// The questions for one registration of one host, which answers them one at a time.
#[derive(Debug)]
pub struct SurveyQueue {
    questions: mpsc::Sender<WaitingQuestion>,
    agent_end: Mutex<AgentEnd>,
}

impl Default for SurveyQueue {
    fn default() -> Self {
        let (sender, questions) = mpsc::channel(MAX_WAITING);
        Self { questions: sender, agent_end: Mutex::new(AgentEnd { questions, reply: None }) }
    }
}

impl SurveyQueue {
    /// Returns the host's answer, or `None` if it gives none in time.
    async fn ask(&self, question: SurveyQuestion) -> Option<SurveyAnswer> {
        let (reply, answer) = oneshot::channel();
        self.questions.try_send(WaitingQuestion { question, reply }).ok()?;
        timeout(ANSWER_TIMEOUT, answer).await.ok()?.ok()
    }

    /// Passes on the agent's answer to its last question, and waits a while for the next.
    async fn exchange(&self, answer: Option<SurveyAnswer>) -> Option<SurveyQuestion> {
        let mut agent_end = self.agent_end.lock().await;
        if let Some((reply, answer)) = agent_end.reply.take().zip(answer) {
            // An asker that has given up has no use for it.
            let _ = reply.send(answer);
        }
        timeout(MAX_IDLE_WAIT, agent_end.next_question()).await.ok()?
    }
}

impl Master {
    /// Reads processes and their parallel workers on any host, this one included.
    ///
    /// Returns `None` if the host's agent is away, is too old to be asked, or does not answer in time.
    pub async fn read_processes(
        &self,
        host: &str,
        processes: Vec<SegmentProcess>,
        detail: ProcessDetail,
    ) -> Option<Vec<GpPidProcInfo>> {
        if processes.is_empty() {
            return Some(Vec::new());
        }
        let question = SurveyQuestion { processes, brief: detail == ProcessDetail::Brief };
        let answer = if host == self.identity.host {
            answer_survey(&self.local_host, question).await
        } else {
            let queue = self.state.lock().hosts.get(host)?.surveys.clone()?;
            queue.ask(question).await
        };
        Some(answer?.processes)
    }

    pub(super) async fn on_survey_request(&self, request: SurveyRequest) -> Result<SurveyOrder, Status> {
        let queue = {
            let state = &mut *self.state.lock();
            let host = state.statestore.subscriber(request.registration)?.host.clone();
            Arc::clone(state.hosts.entry(host).or_default().surveys.get_or_insert_default())
        };
        Ok(SurveyOrder { question: queue.exchange(request.answer).await })
    }
}
