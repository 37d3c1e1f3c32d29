mod ebpf;
mod layout;
mod shell;
mod tools;
fn main() -> anyhow::Result<()> {
    if std::env::args().len() > 1 {
        return ebpf::build();
    }
    for major in [12, 13, 14, 15, 16, 17, 18] {
        tools::postgres(major, true)?;
        std::fs::write(
            format!("yagpcc-agent/layouts/postgresql-{major}.toml"),
            layout::generate(&yagpcc_tests::tools::postgres_prefix(major).join("bin/pg_config"))?,
        )?;
    }
    Ok(())
}
