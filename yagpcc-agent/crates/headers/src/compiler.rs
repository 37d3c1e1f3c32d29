//! Has the C compiler evaluate each fact, and reads the values out of the assembly that it writes.

use std::{
    collections::HashMap,
    fmt::Write,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Output,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tempfile::TempDir;

use crate::{
    Generated,
    facts::{self, Fact},
    runner::Runner,
};

/// The start of the function whose assembly holds the values. The compiler calls each fact's line `fact:N`.
const PROLOGUE: &str = r#"
#define TEXT(name, value) __asm__ volatile("\n.ascii \"->" name " " value "\"")
#define NUMBER(name, value) __asm__ volatile("\n.ascii \"->" name " %c0\"" : : "i" ((int) (value)))
void layout(void) {
#ifdef GP_VERSION_NUM
    TEXT("product", "greenplum");
#else
    TEXT("product", "postgresql");
#endif
    TEXT("major", PG_MAJORVERSION);
    __asm__(".ascii \"->build " PG_VERSION_STR "\"");
#line 1 "fact"
"#;

/// The C compiler, set up for one installation's headers.
pub struct Compiler {
    runner: Runner,
    server_headers: PathBuf,
    /// The directories of the other headers that the server's include.
    other_headers: [String; 2],
    scratch: TempDir,
}

/// Writes a file that the compiler's user can read, whatever the umask is.
fn write_readable(path: &Path, contents: &str) -> std::io::Result<()> {
    fs::write(path, contents)?;
    fs::set_permissions(path, Permissions::from_mode(0o644))
}

impl Compiler {
    pub fn new(pg_config: &Path) -> Result<Self> {
        let pg_config = &std::path::absolute(pg_config)?;
        let runner = Runner::for_owner_of(pg_config)?;
        let server_headers = PathBuf::from(runner.setting(pg_config, "--includedir-server")?);
        ensure!(
            server_headers.join("postgres.h").exists(),
            "the server's headers are not in {}; install its -dev or -devel package",
            server_headers.display()
        );
        // Greenplum's server headers include libpq's private ones.
        let other_headers = [
            runner.setting(pg_config, "--includedir")?,
            runner.setting(pg_config, "--pkgincludedir")? + "/internal",
        ];

        let scratch = tempfile::tempdir()?;
        fs::set_permissions(&scratch, Permissions::from_mode(0o755))?;
        // A server built against an old C library asks for this header, which newer ones have dropped.
        write_readable(&scratch.path().join("xlocale.h"), "#include <locale.h>\n")?;
        Ok(Self { runner, server_headers, other_headers, scratch })
    }

    fn source(&self, facts: &[Fact]) -> Result<String> {
        let mut source = String::new();
        for header in facts::headers().filter(|header| self.server_headers.join(header).exists()) {
            writeln!(source, "#include \"{header}\"")?;
        }
        source += PROLOGUE;
        for Fact { name, expression } in facts {
            writeln!(source, "NUMBER(\"{name}\", ({expression}));")?;
        }
        Ok(source + "}\n")
    }

    fn compile(&self, facts: &[Fact]) -> Result<Output> {
        let source = self.scratch.path().join("layout.c");
        write_readable(&source, &self.source(facts)?)?;
        let [public_headers, private_headers] = &self.other_headers;
        let mut command = self.runner.command(Path::new("cc"));
        command.args(["-w", "-S", "-o", "-", "-D_GNU_SOURCE", "-I"]).arg(&self.server_headers);
        command
            .args(["-I", public_headers, "-idirafter", private_headers, "-idirafter"])
            .arg(self.scratch.path());
        command.arg(source).output().map_err(|cause| {
            anyhow!(
                "cannot run cc: {cause}; install gcc, or make the layout with --output on another host that has the same build"
            )
        })
    }

    /// Evaluates every fact that the server has.
    pub fn evaluate(&self) -> Result<Generated> {
        let mut facts = facts::all(self.server_headers.join("cdb").exists());
        loop {
            let compiled = self.compile(&facts)?;
            if compiled.status.success() {
                return read_values(&String::from_utf8_lossy(&compiled.stdout), facts);
            }
            // Not every version has every fact. The compiler says which it lacks, by line.
            let errors = String::from_utf8_lossy(&compiled.stderr);
            let failed: Vec<usize> = errors
                .lines()
                .filter_map(|error| error.strip_prefix("fact:")?.split(':').next()?.parse().ok())
                .collect();
            let before = facts.len();
            let mut lines = 1..;
            facts.retain(|_| lines.next().is_some_and(|line| !failed.contains(&line)));
            if facts.len() == before {
                let cause = errors.lines().find(|line| line.contains("error")).unwrap_or(&errors);
                bail!(
                    "the headers in {} do not compile: {cause}; if a header is missing, install the package that has it",
                    self.server_headers.display()
                );
            }
        }
    }
}

fn read_values(assembly: &str, facts: Vec<Fact>) -> Result<Generated> {
    let values: HashMap<_, _> = assembly
        .lines()
        .filter_map(|line| line.split_once("\"->")?.1.trim_end().strip_suffix('"')?.split_once(' '))
        .collect();
    let value =
        |name: &str| values.get(name).copied().with_context(|| format!("the compiler gave no {name}"));
    let mut numbers = Vec::new();
    for Fact { name, .. } in facts {
        let number: i32 = value(&name)?.parse()?;
        numbers.push((name, number.cast_unsigned()));
    }
    Ok(Generated {
        product: value("product")?.into(),
        major: value("major")?.into(),
        build: value("build")?.into(),
        facts: numbers,
    })
}
