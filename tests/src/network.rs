//! Network namespaces that stand in for hosts. Nothing in them reaches the real network.

use std::{fs::File, process::Command, thread};

use nix::sched::{CloneFlags, setns, unshare};

/// Addresses of the isolated namespace, which every [`OtherHost`] can reach.
pub const OURS: [&str; 2] = ["10.77.0.1", "10.77.0.2"];

/// Words are separated by spaces.
pub fn run(command: &str) {
    let mut words = command.split(' ');
    let status = Command::new(words.next().expect("it has a first word")).args(words).status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "`{command}` failed; are iproute2 and nftables installed?"
    );
}

/// Moves this thread, and whatever it starts from now on, to a namespace of its own.
pub fn isolate() {
    unshare(CloneFlags::CLONE_NEWNET).expect("we are root");
    run("ip link set lo up");
}

pub struct OtherHost {
    namespace: File,
    number: u8,
}

impl OtherHost {
    /// Isolates this thread, and connects that many namespaces to it.
    pub fn connect<const N: usize>() -> [Self; N] {
        isolate();
        for address in &OURS {
            run(&format!("ip address add {address}/32 dev lo"));
        }
        std::array::from_fn(|place| Self::new(u8::try_from(place + 1).expect("there are few")))
    }

    fn new(number: u8) -> Self {
        let ours = nix::unistd::gettid();
        let make = move || {
            isolate();
            run(&format!("ip link add name eth0 type veth peer name host{number} netns {ours}"));
            run(&format!("ip address add 10.77.{number}.2/24 dev eth0"));
            run("ip link set eth0 up");
            run(&format!("ip route add default via 10.77.{number}.1"));
            File::open("/proc/thread-self/ns/net").expect("it is ours")
        };
        let host = Self { namespace: thread::spawn(make).join().expect("the namespace is made"), number };
        run(&format!("ip address add 10.77.{number}.1/24 dev host{number}"));
        host.set_link("up");
        host
    }

    /// `up` or `down`.
    pub fn set_link(&self, state: &str) {
        run(&format!("ip link set host{} {state}", self.number));
    }

    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        crate::apart(|| {
            setns(&self.namespace, CloneFlags::CLONE_NEWNET).expect("we are root");
            work()
        })
    }
}
