fn main() -> std::process::ExitCode {
    yagpcc_agent::cli::main()
}
