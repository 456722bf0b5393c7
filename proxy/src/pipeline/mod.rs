//! One call, one way through. Front ends identify, normalise and classify; [`process`] does the rest.
//!
//! Each stage takes the value that only the stage before it can make, so none can be skipped.

mod admit;
mod approval;
mod budget;
mod checkpoint;
pub(crate) mod classify;
mod decide;
mod forward;
mod identify;
mod protect;
mod rates;
mod record;
mod seal;
mod stamp;
mod validate;

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD_INDIFFERENT;
use bytes::Bytes;
use tower::ServiceExt;
use uuid::Uuid;
use veda_handoff::{Fault, Governance, Phase, Presented};
use veda_policies::{Args, Call, Effect};
use veda_verifiers::Recognised;

pub(crate) use self::forward::{Completion, Meter, Permit, Tool};
pub(crate) use self::identify::{Admits, Caller, Identity};
pub(crate) use self::rates::Rates;
pub(crate) use self::record::{OwnCall, record_own};
pub(crate) use self::validate::{admission_faults, signer};
use crate::effects::api::ToolLine;
use crate::effects::paths::NamedFile;
use crate::gateway::Gateway;
use crate::records::operation;
use crate::refusal::{Code, Refusal};

/// A call, as its front end hands it over.
pub(crate) struct Intake {
    pub(crate) caller: Caller,
    pub(crate) call: Call,
    pub(crate) task: Option<String>,
    pub(crate) envelope: Option<Result<Presented, Fault>>,
    /// The exact bytes of the body or of a tool's arguments, where they were read.
    pub(crate) raw_args: Option<Bytes>,
    /// There is no more to the body than `raw_args`.
    pub(crate) is_body_read: bool,
    /// It has a body that nothing has read.
    pub(crate) is_streamed: bool,
    pub(crate) recognised: Option<Recognised>,
    /// The server itself, for a recipe that reads back through its tools.
    pub(crate) tools: Option<Arc<dyn ToolLine>>,
    /// For a command that may change anything in this folder.
    pub(crate) workspace: Option<std::path::PathBuf>,
    /// For a shell command: how it was read, or why it cannot be.
    pub(crate) shell: Option<Box<Result<crate::shell::CommandLine, Refusal>>>,
    /// The files on this machine that the arguments name.
    pub(crate) files: Vec<NamedFile>,
    /// The name under which the server's tools are pinned.
    pub(crate) pinned_as: Option<Arc<str>>,
    /// Stands in for the target of a request too malformed to have one.
    pub(crate) description: Option<String>,
    /// What the front end found wrong. The call is then only recorded.
    pub(crate) objection: Option<Refusal>,
}

impl Intake {
    /// A call about which nothing is known yet, and so the worst is assumed.
    pub(crate) fn new(caller: Caller) -> Self {
        let call = Call {
            agent: Arc::clone(&caller.agent),
            run: Arc::clone(&caller.run),
            http: None,
            mcp: None,
            operation: operation::HTTP.into(),
            effect: Effect::Irreversible,
            args: Args::None,
            resolved_args: None,
            program: None,
        };
        Self {
            caller,
            call,
            task: None,
            envelope: None,
            raw_args: None,
            is_body_read: false,
            is_streamed: false,
            tools: None,
            workspace: None,
            shell: None,
            recognised: None,
            files: Vec::new(),
            pinned_as: None,
            description: None,
            objection: None,
        }
    }

    /// Takes an envelope in base64url, with or without padding.
    pub(crate) fn present(&mut self, encoded: &[u8]) -> Result<(), Refusal> {
        if self.envelope.is_some() {
            return Err(Code::RequestAmbiguous.because("the call carries two envelopes"));
        }
        let decoded = URL_SAFE_NO_PAD_INDIFFERENT.decode(encoded.trim_ascii());
        let decoded = decoded.map_err(|error| {
            veda_handoff::Code::HandoffInvalid.because(format!("the envelope is not base64url: {error}"))
        });
        self.envelope = Some(decoded.and_then(|json| Presented::parse(&json)));
        Ok(())
    }

    pub(crate) fn name_task(&mut self, task: Option<&str>) -> Result<(), Refusal> {
        let task = task.map(str::trim).filter(|task| (1..=MAX_TASK_BYTES).contains(&task.len()));
        self.task = Some(
            task.ok_or_else(|| Code::RequestInvalid.because("a task's name is text of 1 to 200 bytes"))?
                .to_owned(),
        );
        Ok(())
    }
}

pub(crate) struct Reply<Answer> {
    pub(crate) call: Uuid,
    pub(crate) result: Result<Answered<Answer>, Refusal>,
}

pub(crate) enum Answered<Answer> {
    /// The outcome is recorded when the [`Completion`] is dropped: keep it until the answer has ended.
    Forwarded(Answer, Completion),
    /// Phase 1: the call would be allowed, and was not sent.
    Planned,
}

/// The pipeline, as the service that every front end calls.
#[derive(Clone)]
pub(crate) struct Pipeline(pub(crate) Arc<Gateway>);

impl Pipeline {
    pub(crate) async fn submit<T: Tool>(self, intake: Intake, tool: T) -> Reply<T::Answer> {
        let Ok(reply) = self.oneshot((intake, tool)).await;
        reply
    }

    /// Records a request that is refused before it is a call, and returns its id.
    pub(crate) async fn turn_away(self, intake: Intake, refusal: &Refusal) -> Uuid {
        let case = Case::open(self.0, intake);
        record::refusal(&case, refusal).await;
        case.id
    }
}

impl<T: Tool> tower::Service<(Intake, T)> for Pipeline {
    type Response = Reply<T::Answer>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, (intake, tool): (Intake, T)) -> Self::Future {
        let case = Case::open(Arc::clone(&self.0), intake);
        Box::pin(async move { Ok(process(case, tool).await) })
    }
}

async fn process<T: Tool>(mut case: Box<Case>, tool: T) -> Reply<T::Answer> {
    let judged = async {
        let validated = validate::validate(&mut case).await?;
        loop {
            match decide::decide(&mut case, &validated).await {
                Err(refusal) if refusal.code.is_approvable() && case.approver.is_none() => {
                    Box::pin(approval::seek(&mut case, refusal)).await?;
                }
                decided => return decided,
            }
        }
    }
    .await;
    Reply { call: case.id, result: carry_out(case, judged, tool).await }
}

async fn carry_out<T: Tool>(
    mut case: Box<Case>,
    judged: Result<decide::Decided, Refusal>,
    tool: T,
) -> Result<Answered<T::Answer>, Refusal> {
    let decided = record::if_refused(&case, judged).await?;
    if case.phase == Phase::Plan {
        return record::plan(&case, &decided).await.map(|()| Answered::Planned);
    }
    let tasks = (case.effect != Effect::Read).then(|| case.gateway.tasks.clone());
    let execution = async move {
        let prepared = async {
            let admitted = admit::admit(&mut case, decided).await?;
            checkpoint::checkpoint(&mut case, admitted).await
        }
        .await;
        let result = async {
            let checkpointed = record::if_refused(&case, prepared).await?;
            let recorded = record::intent(&case, checkpointed).await?;
            forward::forward(&case, recorded, tool).await
        }
        .await;
        if !case.charges.is_empty() && budget::is_unspent(&result) {
            Box::pin(budget::release(&mut case)).await;
        }
        result
    };
    match tasks {
        // A write has its own task, so a client that hangs up cannot lose its outcome or free its lock.
        Some(tasks) => tasks
            .spawn(execution)
            .await
            .unwrap_or_else(|_| Err(Code::UpstreamFailed.because("veda is stopping").after_sending())),
        None => execution.await,
    }
}

/// A call on its way through, with what the stages have found so far.
struct Case {
    gateway: Arc<Gateway>,
    id: Uuid,
    intake: Intake,
    target: String,
    phase: Phase,
    presented: Option<Presented>,
    gates: Governance,
    /// After `treat_as`.
    effect: Effect,
    /// The rule that allowed it.
    rule: Option<Arc<str>>,
    /// What `--observe` let pass.
    overlooked: Option<Refusal>,
    /// The change to its tool's definition that awaits approval.
    change: Option<String>,
    /// What a person's answer would be filed under.
    approval_key: Option<String>,
    approver: Option<String>,
    /// It was recorded when it was held, and nothing has come of that.
    is_recorded: bool,
    /// What it has been charged.
    charges: Vec<crate::store::Charge>,
    edits: stamp::Edits,
    waits: bool,
}

impl Case {
    fn open(gateway: Arc<Gateway>, mut intake: Intake) -> Box<Self> {
        let target = intake.description.take().unwrap_or_else(|| intake.call.target());
        Box::new(Self {
            gateway,
            id: Uuid::new_v4(),
            target: seal::recordable(target),
            phase: Phase::Execute,
            presented: None,
            gates: Governance::default(),
            effect: intake.call.effect,
            rule: None,
            overlooked: None,
            change: None,
            approval_key: None,
            approver: None,
            is_recorded: false,
            charges: Vec::new(),
            edits: stamp::Edits::default(),
            waits: false,
            intake,
        })
    }

    fn is_checkpointed_on_disk(&self) -> bool {
        self.effect == Effect::Reversible
            && (!self.intake.files.is_empty() || self.intake.workspace.is_some())
    }

    /// Refuses, unless the gateway only observes.
    fn object(&mut self, refusal: Refusal) -> Result<(), Refusal> {
        if !self.gateway.observes {
            return Err(refusal);
        }
        self.overlooked.get_or_insert(refusal);
        Ok(())
    }
}

const MAX_TASK_BYTES: usize = 200;
