fn main() -> std::process::ExitCode {
    veda_proxy::main()
}
