//! Generates a layout file by compiling a small C program against a server's installed headers.

pub mod built_in;
mod plan_facts;

use std::{fmt::Write, fs, path::Path, process::Command};

use anyhow::{Context, Result, bail};
use xtask::shell::output;

const HEADERS: [&str; 10] = [
    "postgres.h",
    "commands/prepare.h",
    "executor/execdesc.h",
    "executor/instrument.h",
    "libpq/libpq-be.h",
    "libpq/libpq.h",
    "nodes/execnodes.h",
    "pgstat.h",
    "tcop/utility.h",
    "utils/portal.h",
];

/// Each is included where the server has it.
const OPTIONAL_HEADERS: [&str; 5] =
    ["storage/aio.h", "cdb/cdbdtxcontextinfo.h", "cdb/cdbinterconnect.h", "cdb/cdbvars.h", "cdb/ic_udpifc.h"];

const FIELDS: &[(&str, &str)] = &[
    (
        "BufferUsage",
        "shared_blks_hit shared_blks_read shared_blks_dirtied shared_blks_written local_blks_hit \
         local_blks_read local_blks_dirtied local_blks_written temp_blks_read temp_blks_written \
         blk_read_time blk_write_time shared_blk_read_time shared_blk_write_time local_blk_read_time \
         local_blk_write_time",
    ),
    ("CachedPlanSource", "query_string"),
    ("EState", "es_processed es_total_processed"),
    ("ErrorData", "elevel sqlerrcode message"),
    ("PGPROC", "wait_event_info"),
    ("PQcommMethods", "is_send_pending"),
    (
        "PgBackendStatus",
        "st_procpid st_proc_start_timestamp st_activity_start_timestamp st_state st_appname \
         st_activity_raw st_activity st_query_id",
    ),
    ("Port", "remote_host remote_port database_name user_name"),
    ("PortalData", "sourceText queryDesc"),
    ("PreparedStatement", "plansource prepare_time"),
    ("QueryCompletion", "nprocessed"),
    ("QueryDesc", "sourceText estate"),
    ("WalUsage", "wal_records wal_bytes"),
    ("instr_time", "tv_nsec tv_usec"),
];

/// Asked only of the Greenplum family.
const GREENPLUM_FIELDS: &[(&str, &str)] = &[
    ("ChunkTransportState", "sliceTable estate"),
    ("DtxContextInfo", "distributedSnapshot.distribTransactionTimeStamp"),
    ("EState", "interconnect_context motionlayer_context"),
    ("MotionLayerState", "stat_total_chunks_sent stat_total_bytes_sent stat_tuple_bytes_recvd"),
    ("PlannedStmt", "planGen"),
    ("QueryDesc", "es_processed"),
    ("SliceTable", "ic_instance_id"),
    ("icpkthdr", "icId dstContentId flags seq"),
];

const SIZES: [&str; 5] = ["BufferUsage", "ErrorData", "ICStatistics", "WalUsage", "icpkthdr"];

const CONSTANTS: &[&str] = &[
    "CACHEDPLANSOURCE_MAGIC",
    "ERROR",
    "GP_ROLE_EXECUTE",
    "INTERCONNECT_TYPE_UDPIFC",
    "IOMETHOD_WORKER",
    "PROCESS_UTILITY_SUBCOMMAND",
    "STATE_IDLE",
    "STATE_IDLEINTRANSACTION",
    "STATE_IDLEINTRANSACTION_ABORTED",
    "STATE_RUNNING",
];

/// Each fact's name in the file, and the C expression that gives it.
/// `product_fields` are asked for beside those that every product may have.
fn facts(product_fields: &[(&str, &str)]) -> Vec<(String, String)> {
    let mut facts = Vec::new();
    for (owner, fields) in FIELDS.iter().chain(product_fields).chain(plan_facts::FIELDS) {
        for field in fields.split_whitespace() {
            facts.push((format!("{owner}.{field}"), format!("__builtin_offsetof({owner}, {field})")));
        }
    }
    facts.extend(SIZES.map(|owner| (format!("sizeof({owner})"), format!("sizeof({owner})"))));
    facts.extend(CONSTANTS.iter().map(|&name| (name.to_owned(), name.to_owned())));
    facts.push(("ProcessUtility.context".into(), "PG_VERSION_NUM >= 140000 ? 3 : 2".into()));
    for (prefix, names) in plan_facts::CONSTANTS {
        facts.extend(
            names.split_whitespace().map(|name| [prefix, name].concat()).map(|name| (name.clone(), name)),
        );
    }
    facts.extend(plan_facts::OTHERS.map(|(name, expression)| (name.into(), expression.into())));
    facts
}

fn program(facts: &[(String, String)]) -> Result<String> {
    let mut source = String::new();
    for header in HEADERS {
        writeln!(source, "#include \"{header}\"")?;
    }
    for header in OPTIONAL_HEADERS.into_iter().chain(plan_facts::HEADERS) {
        writeln!(source, "#if __has_include(\"{header}\")\n#include \"{header}\"\n#endif")?;
    }
    source.push_str(
        r#"#undef printf
int main(void) {
#ifdef GP_VERSION_NUM
    printf("product = \"greenplum\"\n");
#else
    printf("product = \"postgresql\"\n");
#endif
    printf("major = \"%s\"\n\n[facts]\n", PG_MAJORVERSION);
#line 1 "fact"
"#,
    );
    for (name, expression) in facts {
        writeln!(source, r#"    printf("\"{name}\" = %u\n", (unsigned) ({expression}));"#)?;
    }
    Ok(source + "}\n")
}

/// The text of the layout file for the server that `pg_config` describes.
pub fn generate(pg_config: &Path) -> Result<String> {
    let setting = |name| output(Command::new(pg_config).arg(name)).map(|path| path.trim().to_owned());
    let server_headers = setting("--includedir-server")?;
    let other_headers = setting("--includedir")?;
    let scratch = tempfile::tempdir()?;
    let source = scratch.path().join("layout.c");
    let executable = scratch.path().join("layout");

    // A server built against an old C library asks for this header, which newer ones have dropped.
    fs::write(scratch.path().join("xlocale.h"), "#include <locale.h>\n")?;

    // Not every version has every fact. The compiler says which it lacks, by line.
    let is_greenplum = Path::new(&server_headers).join("cdb").exists();
    let mut facts = facts(if is_greenplum { GREENPLUM_FIELDS } else { &[] });
    loop {
        fs::write(&source, program(&facts)?)?;
        let compiled = Command::new("cc")
            .args(["-w", "-D_GNU_SOURCE", "-I", &server_headers, "-I", &other_headers, "-idirafter"])
            .arg(scratch.path())
            // Greenplum's server headers include libpq's private ones.
            .args(["-idirafter", &format!("{}/internal", setting("--pkgincludedir")?)])
            .arg("-o")
            .args([&executable, &source])
            .output()
            .context("cannot run cc; install a C compiler")?;
        if compiled.status.success() {
            break;
        }
        let errors = String::from_utf8_lossy(&compiled.stderr);
        let before = facts.len();
        let mut line = 0;
        facts.retain(|_| {
            line += 1;
            !errors.lines().any(|error| error.starts_with(&format!("fact:{line}:")))
        });
        if facts.len() == before {
            bail!(
                "the headers in {server_headers} do not compile; install the server's -dev package:\n{errors}"
            );
        }
    }
    Ok(format!("# Generated by `cargo xtask layout`.\n{}", output(&mut Command::new(executable))?))
}
