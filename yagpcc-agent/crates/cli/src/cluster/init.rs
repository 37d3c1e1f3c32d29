//! `yagpcc cluster init`: a directory for the masters and one for every other host.

use std::{
    fs::{self, DirBuilder, File},
    io::Write,
    net::IpAddr,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
};
use rustls::pki_types::ServerName;
use yagpcc_net::{CLUSTER_PORT, new_token};

use crate::output::print_line;

#[derive(Args)]
pub struct InitArgs {
    /// The coordinator's host, by the name or address that the others reach it at; repeat it for the standby's
    #[arg(long = "master", required = true, value_delimiter = ',', value_name = "HOST", value_parser = parse_host)]
    masters: Vec<String>,
    /// Where agents join
    #[arg(long, default_value_t = CLUSTER_PORT, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// The directory to make
    #[arg(long, default_value = "yagpcc-cluster", value_name = "DIR", value_parser = parse_plain_path)]
    output: PathBuf,
    /// Where the files will be on each host
    #[arg(long, default_value = "/etc/yagpcc", value_name = "DIR", value_parser = parse_plain_path)]
    install_dir: PathBuf,
}

fn parse_host(text: &str) -> Result<String, &'static str> {
    ServerName::try_from(text.trim())
        .map(|_| text.trim().into())
        .map_err(|_| "it is a host's name or address, with no port")
}

/// Accepts only a path that is safe unquoted, as it goes into shell commands and files that systemd reads.
fn parse_plain_path(text: &str) -> Result<PathBuf, &'static str> {
    let is_plain = !text.is_empty()
        && text.chars().all(|character| character.is_alphanumeric() || "/._-".contains(character));
    if is_plain { Ok(text.into()) } else { Err("use only letters, digits and / . _ -") }
}

/// The cluster's TLS files, as PEM. The authority's own key is kept nowhere.
struct ClusterCertificates {
    authority: String,
    master: String,
    master_key: String,
}

fn certificates(masters: &[String]) -> Result<ClusterCertificates> {
    let mut root = CertificateParams::default();
    root.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    root.distinguished_name.push(DnType::CommonName, "yagpcc cluster authority");
    let issuer = CertifiedIssuer::self_signed(root, KeyPair::generate()?)?;
    let mut leaf = CertificateParams::new(masters)?;
    let key = KeyPair::generate()?;
    leaf.distinguished_name.push(DnType::CommonName, "yagpcc master");
    leaf.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
    Ok(ClusterCertificates {
        authority: issuer.pem(),
        master: leaf.signed_by(&key, &issuer)?.pem(),
        master_key: key.serialize_pem(),
    })
}

/// Makes a directory of files, given by name and text, that only their owner can read.
fn write_private(directory: &Path, files: &[(&str, &str)]) -> Result<()> {
    DirBuilder::new().mode(0o700).create(directory)?;
    for (name, text) in files {
        File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(directory.join(name))?
            .write_all(text.as_bytes())?;
    }
    Ok(())
}

fn is_ipv6(host: &str) -> bool {
    host.parse().is_ok_and(|ip: IpAddr| ip.is_ipv6())
}

/// The environment file of a master.
fn master_environment(InitArgs { masters, port, install_dir, .. }: &InitArgs) -> String {
    let any_address = if masters.iter().any(|host| is_ipv6(host)) { "[::]" } else { "0.0.0.0" };
    let install_dir = install_dir.display();
    format!(
        "YAGPCC_CLUSTER_LISTEN={any_address}:{port}\n\
         YAGPCC_CLUSTER_TOKEN_FILE={install_dir}/cluster.token\n\
         YAGPCC_CLUSTER_TLS_CERT={install_dir}/master.crt\n\
         YAGPCC_CLUSTER_TLS_KEY={install_dir}/master.key\n"
    )
}

/// The environment file of every other host.
fn segment_environment(InitArgs { masters, port, install_dir, .. }: &InitArgs) -> String {
    let address =
        |host: &String| if is_ipv6(host) { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    let addresses = masters.iter().map(address).collect::<Vec<_>>().join(",");
    let install_dir = install_dir.display();
    format!(
        "YAGPCC_ROLE=segment\n\
         YAGPCC_MASTER={addresses}\n\
         YAGPCC_CLUSTER_TOKEN_FILE={install_dir}/cluster.token\n\
         YAGPCC_CLUSTER_TLS_CA={install_dir}/ca.crt\n"
    )
}

/// Makes the output directory under another name and then renames it, so that a failure leaves nothing.
fn write_output(options: &InitArgs, token: &str, certificates: &ClusterCertificates) -> Result<()> {
    let parent = std::path::absolute(&options.output)?.parent().context("it has no parent")?.to_owned();
    let staging = tempfile::tempdir_in(parent)?;
    write_private(
        &staging.path().join("master"),
        &[
            ("yagpcc.env", &master_environment(options)),
            ("cluster.token", token),
            ("master.crt", &certificates.master),
            ("master.key", &certificates.master_key),
        ],
    )?;
    write_private(
        &staging.path().join("segment"),
        &[
            ("yagpcc.env", &segment_environment(options)),
            ("cluster.token", token),
            ("ca.crt", &certificates.authority),
        ],
    )?;
    Ok(fs::rename(staging.path(), &options.output)?)
}

pub fn run(options: &InitArgs) -> Result<()> {
    let output = options.output.display();
    ensure!(options.install_dir.is_absolute(), "--install-dir must start with /");
    ensure!(
        fs::symlink_metadata(&options.output).is_err(),
        "{output} exists, and may hold a running cluster's keys; move it away, or pass another --output"
    );
    let token = format!("{}\n", new_token()?);
    let certificates = certificates(&options.masters)?;
    write_output(options, &token, &certificates).map_err(|error| anyhow!("cannot make {output}: {error}"))?;
    print_instructions(options)
}

fn print_instructions(InitArgs { masters, output, install_dir, .. }: &InitArgs) -> Result<()> {
    let output = output.display();
    let install_dir = install_dir.display();
    let start = |from: &str| {
        format!(
            "sudo install -D -m 600 -t {install_dir} {from}/* && sudo systemd-run --unit yagpcc -p EnvironmentFile={install_dir}/yagpcc.env"
        )
    };
    print_line(&format!(
        "Made {output}/master and {output}/segment. Both hold secrets; delete the copies once they are installed.\n\n\
         With the segments' hosts in the file `hosts`:\n\n  \
         gpscp -f hosts -r {output}/segment \"$(command -v yagpcc)\" =:\n  \
         gpssh -f hosts 'sudo install yagpcc /usr/local/bin && {} /usr/local/bin/yagpcc serve'\n\n\
         On {}:\n\n  {} \"$(command -v yagpcc)\" serve\n\n\
         Where the package is installed, leave the binary alone, and in place of systemd-run:\n\n  \
         sudo systemctl enable yagpcc && sudo systemctl restart yagpcc",
        start("segment"),
        masters.join(" and "),
        start(&format!("{output}/master"))
    ))
}
