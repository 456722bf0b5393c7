//! A veda with a home and a configuration of its own.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_veda-under-test");
pub(crate) const SCRIPTED_SERVER: &str = env!("CARGO_BIN_EXE_scripted-server");

pub(crate) struct Veda {
    _scratch: tempfile::TempDir,
    folder: PathBuf,
    pub(crate) variables: Vec<(&'static str, String)>,
}

pub(crate) struct Output {
    pub(crate) status: i32,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Veda {
    pub(crate) fn new(config: &str) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let veda =
            Self { folder: scratch.path().canonicalize().unwrap(), _scratch: scratch, variables: Vec::new() };
        fs::create_dir(veda.path("work")).unwrap();
        veda.configure(config);
        veda
    }

    pub(crate) fn configure(&self, config: &str) {
        fs::write(self.path("veda.toml"), config).unwrap();
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Writes a file, and returns its path.
    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self.path(name).display().to_string()
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub(crate) fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(BINARY);
        command
            .args(words)
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .current_dir(self.path("work"))
            .stdin(Stdio::null());
        command
            .env("HOME", &self.folder)
            .env("VEDA_HOME", self.path("home"))
            .env("VEDA_CONFIG", self.path("veda.toml"));
        command.envs(self.variables.clone());
        command
    }

    pub(crate) fn run(&self, words: &[&str]) -> Output {
        let output = self.command(words).output().unwrap();
        let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Output { status: output.status.code().unwrap(), out, err }
    }

    #[track_caller]
    pub(crate) fn expect(&self, status: i32, words: &[&str]) -> Output {
        let output = self.run(words);
        assert_eq!(output.status, status, "{words:?}\n{}\n{}", output.out, output.err);
        output
    }

    pub(crate) fn json(&self, words: &[&str]) -> Value {
        let output = self.run(&[words, &["--json"]].concat());
        serde_json::from_str(&output.out)
            .unwrap_or_else(|_| panic!("{words:?}\n{}\n{}", output.out, output.err))
    }

    pub(crate) fn log(&self, filters: &[&str]) -> Vec<Value> {
        self.expect(0, &[&["log", "--json"], filters].concat())
            .out
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// One member of each of the agents' own calls, as text.
    pub(crate) fn logged(&self, member: &str) -> Vec<String> {
        self.log(&[]).iter().map(|call| call[member].as_str().unwrap_or("-").to_owned()).collect()
    }

    pub(crate) fn serve(&self, options: &[&str]) -> Sidecar {
        let mut process =
            Process::spawn(self.command(
                &[&["serve", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"], options].concat(),
            ));
        let ready = process.read_json();
        let text = |name: &str| ready[name].as_str().unwrap().to_owned();
        Sidecar { proxy: text("proxy"), admin: text("admin"), ca: text("ca").into(), process }
    }

    /// Wraps the scripted server, with `work` as its folder.
    pub(crate) fn wrap(&self, mode: &str) -> Process {
        Process::spawn(self.command(&[
            "mcp",
            "--name",
            "files",
            "--",
            SCRIPTED_SERVER,
            self.path("work").to_str().unwrap(),
            mode,
        ]))
    }

    /// Every file under the home that is text, joined.
    pub(crate) fn stored_text(&self, folder: &str) -> String {
        files_under(&self.path("home").join(folder))
            .iter()
            .map(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned())
            .collect()
    }
}

pub(crate) fn files_under(path: &Path) -> Vec<PathBuf> {
    let mut files = match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.is_file().then(|| path.to_owned())),
    };
    files.sort();
    files
}

/// Killed on drop.
pub(crate) struct Process {
    pub(crate) child: Child,
    output: BufReader<ChildStdout>,
}

impl Process {
    pub(crate) fn spawn(mut command: Command) -> Self {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        Self { output: BufReader::new(child.stdout.take().unwrap()), child }
    }

    pub(crate) fn send(&mut self, line: impl AsRef<[u8]>) {
        self.child.stdin.as_mut().unwrap().write_all(&[line.as_ref(), b"\n"].concat()).unwrap();
    }

    pub(crate) fn read_line(&mut self) -> String {
        let mut line = String::new();
        self.output.read_line(&mut line).unwrap();
        line
    }

    pub(crate) fn read_json(&mut self) -> Value {
        serde_json::from_str(&self.read_line()).unwrap()
    }

    pub(crate) fn request(&mut self, method: &str, params: Value) -> Value {
        self.send(json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }).to_string());
        self.read_json()
    }

    /// The text of a tool's result.
    pub(crate) fn call(&mut self, tool: &str, arguments: Value) -> String {
        let reply = self.request("tools/call", json!({ "name": tool, "arguments": arguments }));
        reply["result"]["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{reply}")).to_owned()
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub(crate) fn stop(&mut self, signal: Signal) -> Option<i32> {
        self.signal(signal);
        self.child.wait().unwrap().code()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) struct Sidecar {
    pub(crate) process: Process,
    pub(crate) proxy: String,
    pub(crate) admin: String,
    pub(crate) ca: PathBuf,
}

impl Sidecar {
    /// `line` is a method and a URL.
    pub(crate) fn request(&self, line: &str, headers: &[&str], body: impl AsRef<[u8]>) -> Reply {
        self.raw(request_bytes(line, headers, body.as_ref()))
    }

    pub(crate) fn get(&self, url: &str) -> Reply {
        self.request(&format!("GET {url}"), &[], "")
    }

    pub(crate) fn raw(&self, bytes: impl AsRef<[u8]>) -> Reply {
        exchange(connect(&self.proxy), bytes.as_ref())
    }
}

pub(crate) fn connect(address: &str) -> TcpStream {
    let connection = TcpStream::connect(address).unwrap();
    connection.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    connection
}

pub(crate) fn request_bytes(line: &str, headers: &[&str], body: &[u8]) -> Vec<u8> {
    let length = (!body.is_empty()).then(|| format!("Content-Length: {}", body.len()));
    let headers: String =
        headers.iter().copied().chain(length.as_deref()).map(|header| format!("{header}\r\n")).collect();
    [format!("{line} HTTP/1.1\r\nConnection: close\r\n{headers}\r\n").as_bytes(), body].concat()
}

pub(crate) fn exchange(mut connection: impl Read + Write, request: &[u8]) -> Reply {
    // A refusal may come, and the connection close, before all of a large request is written.
    let _ = connection.write_all(request);
    let mut response = Vec::new();
    let _ = connection.read_to_end(&mut response);
    let response = String::from_utf8_lossy(&response);
    let (head, body) = response.split_once("\r\n\r\n").unwrap_or_else(|| panic!("no response: {response:?}"));
    Reply { status: head.split(' ').nth(1).unwrap().parse().unwrap(), head: head.into(), body: body.into() }
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) head: String,
    pub(crate) body: String,
}

impl Reply {
    pub(crate) fn header(&self, name: &str) -> &str {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap_or_default()
    }

    /// Such as `403 POLICY_DENIED`, or `200`.
    pub(crate) fn result(&self) -> String {
        format!("{} {}", self.status, self.header("Veda-Code")).trim().to_owned()
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

#[track_caller]
pub(crate) fn eventually(mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(30), "it did not come true");
        thread::sleep(Duration::from_millis(20));
    }
}
