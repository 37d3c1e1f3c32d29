//! Works out what each register holds before each instruction of a function.
//!
//! A value counts only if it is the same on every path that leads to the instruction. A call that
//! reports an error never returns, and the code cannot say which calls those are. So the path out of a call is
//! followed only if no other is found to the instruction after it.

use std::collections::BTreeSet;

use super::{
    operation::{Destination, INSTRUCTION_BYTES, Operation},
    values::Registers,
};

/// The instructions of one function, and where control goes from each.
struct Flow<'a> {
    start: u64,
    operations: &'a [Operation],
    /// The places of the instructions that some jump names.
    targets: BTreeSet<usize>,
}

impl<'a> Flow<'a> {
    fn new(start: u64, operations: &'a [Operation]) -> Self {
        let mut flow = Self { start, operations, targets: BTreeSet::new() };
        for operation in operations {
            if let Operation::Jump(Destination::Fixed(target)) | Operation::Branch(target) = *operation {
                flow.targets.extend(flow.place_of(target));
            }
        }
        flow
    }

    fn is_jumped_to(&self, place: usize) -> bool {
        self.targets.contains(&place)
    }

    /// The place of the instruction at `address`, if that is in the function.
    fn place_of(&self, address: u64) -> Option<usize> {
        let place = usize::try_from(address.checked_sub(self.start)?).ok()? / INSTRUCTION_BYTES;
        (place < self.operations.len()).then_some(place)
    }

    /// The instructions that are known to follow this one.
    fn successors(&self, place: usize) -> impl Iterator<Item = usize> + use<> {
        let next = Some(place + 1).filter(|&next| next < self.operations.len());
        let both = match self.operations[place] {
            Operation::Jump(Destination::Fixed(target)) => [self.place_of(target), None],
            Operation::Jump(Destination::In(_)) | Operation::Return => [None, None],
            Operation::Branch(target) => [self.place_of(target), next],
            _ => [None, next],
        };
        both.into_iter().flatten()
    }

    /// The instructions that nothing is known to lead to, other than padding. They are the cases of a `switch`.
    fn cases(&self) -> Vec<usize> {
        let mut cases = Vec::new();
        let mut falls_in = true;
        for (place, operation) in self.operations.iter().enumerate() {
            if !falls_in && !self.is_jumped_to(place) {
                if matches!(operation, Operation::Nothing) {
                    continue;
                }
                cases.push(place);
            }
            falls_in = !matches!(operation, Operation::Jump(_) | Operation::Return);
        }
        cases
    }
}

/// The search of one function's paths.
struct Search<'a> {
    flow: Flow<'a>,
    cases: Vec<usize>,
    /// The registers before each instruction that has been reached. One more place stands for the table of a
    /// `switch`, through which any indirect jump leads to any case.
    before: Vec<Option<Registers>>,
    /// The instructions whose successors may be out of date.
    pending: Vec<usize>,
    /// The calls that have been reached, and not yet taken to return.
    doubtful_calls: BTreeSet<usize>,
    returning_calls: BTreeSet<usize>,
}

impl Search<'_> {
    fn arrive(&mut self, place: usize, registers: &Registers) {
        let met = Some(self.before[place].map_or(*registers, |known| known.meet(registers)));
        // An instruction comes again only when a value has been lost there, so the search ends.
        if met != self.before[place] {
            self.before[place] = met;
            self.pending.push(place);
        }
    }

    fn leave(&mut self, place: usize) {
        let Some(registers) = self.before[place] else { return };
        let (after, successors) = match self.flow.operations.get(place) {
            None => (registers, self.cases.clone()),
            Some(Operation::Jump(Destination::In(_))) => (registers, vec![self.flow.operations.len()]),
            Some(Operation::Call(_))
                if self.flow.is_jumped_to(place + 1) && !self.returning_calls.contains(&place) =>
            {
                self.doubtful_calls.insert(place);
                return;
            }
            Some(operation) => (registers.after(place, operation), self.flow.successors(place).collect()),
        };
        for successor in successors {
            self.arrive(successor, &after);
        }
    }

    fn run(&mut self) {
        loop {
            while let Some(place) = self.pending.pop() {
                self.leave(place);
            }
            let Some(call) = self.doubtful_calls.pop_first() else { return };
            if self.before[call + 1].is_none() {
                self.returning_calls.insert(call);
                self.pending.push(call);
            }
        }
    }
}

/// The registers before each of these instructions, of which the first is at `start` and is the entry.
pub fn before_each(start: u64, operations: &[Operation]) -> Vec<Registers> {
    let flow = Flow::new(start, operations);
    let mut search = Search {
        cases: flow.cases(),
        flow,
        before: vec![None; operations.len() + 1],
        pending: Vec::new(),
        doubtful_calls: BTreeSet::new(),
        returning_calls: BTreeSet::new(),
    };
    search.arrive(0, &Registers::UNKNOWN);
    search.run();
    search.before.pop();
    search.before.into_iter().map(|registers| registers.unwrap_or(Registers::UNKNOWN)).collect()
}
