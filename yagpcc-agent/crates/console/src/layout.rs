//! What every page has around its own part.

use maud::{DOCTYPE, Markup, html};
use yagpcc_proto::ext::v1::Problem;

const MAX_SHOWN_PROBLEMS: usize = 5;

const TABS: [(&str, &str); 7] = [
    ("/", "Overview"),
    ("/queries", "Queries"),
    ("/sessions", "Sessions"),
    ("/blocking", "Blocking"),
    ("/history", "History"),
    ("/hosts", "Hosts"),
    ("/rules", "Rules"),
];

/// A page's own part, which [`render`] completes.
pub struct Page {
    pub title: String,
    /// The path of the tab that it belongs under.
    pub tab: &'static str,
    /// Seconds between updates; 0 for none.
    pub refresh_seconds: u32,
    pub body: Markup,
}

/// Lists what is wrong. Every page begins with this, since its figures may be incomplete for that reason.
fn banner(problems: &[Problem]) -> Markup {
    html! {
        div #agent-problems {
            @for problem in problems.iter().take(MAX_SHOWN_PROBLEMS) {
                p.alert { (problem.host) ": " (problem.message) }
            }
            @if problems.len() > MAX_SHOWN_PROBLEMS {
                p.alert { "There are " (problems.len() - MAX_SHOWN_PROBLEMS) " more; " code { "yagpcc cluster" } " lists them all." }
            }
        }
    }
}

/// What the layout shows of the agent, to a browser that is signed in.
pub struct AgentSummary<'a> {
    pub hostname: &'a str,
    pub problems: Vec<Problem>,
}

/// Makes the whole document. With no `agent`, it has no navigation and tells nothing of the agent.
pub fn render(page: &Page, agent: Option<&AgentSummary>) -> Markup {
    let problems = agent.map_or(&[][..], |agent| &agent.problems);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (page.title) " · yagpcc" }
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/console.css";
                script src="/console.js" {}
            }
            body {
                a.skip href="#main" { "Skip to the content" }
                header {
                    a.brand href="/" { img src="/icon.svg" alt="" width="22" height="22"; "yagpcc" }
                    @if let Some(agent) = agent {
                        nav { @for (path, name) in TABS { a href=(path) aria-current=[(path == page.tab).then_some("page")] { (name) } } }
                        span.place { (agent.hostname) }
                    }
                    span #lost role="status" hidden { "The agent does not answer" }
                    @if page.refresh_seconds != 0 { button #pause type="button" aria-pressed="false" title="Pause updates (p)" { "Pause" } }
                    button #theme type="button" title="Switch between light and dark" { "Theme" }
                    @if agent.is_some() { form method="post" action="/sign-out" { button { "Sign out" } } }
                }
                main #main data-refresh=(page.refresh_seconds) { (banner(problems)) (page.body) }
                @if agent.is_some() {
                    footer {
                        span.missing { "n/a" } " not measured · " span.sampled { "~" } " sampled · " span.partial { "+" } " partial · * includes batches · ( ) uncertain · times in "
                        (jiff::ZonedDateTime::now().strftime("%Z")) " · keys: " kbd { "1" } "–" kbd { "7" } " pages, " kbd { "/" } " filter, " kbd { "p" } " pause"
                    }
                }
            }
        }
    }
}

/// The form for signing in, which leads on to the path `next`.
pub fn sign_in(problem: &str, next: &str) -> Page {
    let body = html! {
        section.card.narrow {
            h1 { "Sign in" }
            @if !problem.is_empty() { p.alert role="alert" { (problem) } }
            p { "Run " code { "sudo yagpcc console" } " on the agent's host and open the link that it prints, or paste the agent's read or admin token." }
            form.filters method="post" action="/sign-in" {
                input type="hidden" name="next" value=(next);
                label.wide { "Token" input type="password" name="code" required autofocus; }
                button.primary { "Sign in" }
            }
        }
    };
    Page { title: "Sign in".into(), tab: "", refresh_seconds: 0, body }
}

pub fn failure(title: &str, message: &str) -> Page {
    Page {
        title: title.into(),
        tab: "",
        refresh_seconds: 0,
        body: html! { section.card.narrow { h1 { (title) } p role="alert" { (message) } } },
    }
}
