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
pub struct Options {
    /// The coordinator's host, by the name or address that the others reach it at; repeat it for the standby's
    #[arg(long = "master", required = true, value_delimiter = ',', value_name = "HOST", value_parser = host)]
    masters: Vec<String>,
    /// Where agents join
    #[arg(long, default_value_t = CLUSTER_PORT, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// The directory to make
    #[arg(long, default_value = "yagpcc-cluster", value_name = "DIR", value_parser = plain_path)]
    output: PathBuf,
    /// Where the files will be on each host
    #[arg(long, default_value = "/etc/yagpcc", value_name = "DIR", value_parser = plain_path)]
    install_dir: PathBuf,
}

fn host(text: &str) -> Result<String, &'static str> {
    ServerName::try_from(text.trim())
        .map(|_| text.trim().into())
        .map_err(|_| "it is a host's name or address, with no port")
}

/// It goes unquoted into shell commands and into files that systemd reads.
fn plain_path(text: &str) -> Result<PathBuf, &'static str> {
    let is_plain = !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    is_plain.then(|| text.into()).ok_or("use only letters, digits and / . _ -")
}

/// The authority's certificate, the masters' and its key. The authority's own key is kept nowhere.
fn certificates(masters: &[String]) -> Result<[String; 3]> {
    let mut root = CertificateParams::default();
    root.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    root.distinguished_name.push(DnType::CommonName, "yagpcc cluster authority");
    let issuer = CertifiedIssuer::self_signed(root, KeyPair::generate()?)?;
    let (mut leaf, key) = (CertificateParams::new(masters)?, KeyPair::generate()?);
    leaf.distinguished_name.push(DnType::CommonName, "yagpcc master");
    leaf.extended_key_usages.push(ExtendedKeyUsagePurpose::ServerAuth);
    Ok([issuer.pem(), leaf.signed_by(&key, &issuer)?.pem(), key.serialize_pem()])
}

fn write(directory: &Path, files: &[(&str, &str)]) -> Result<()> {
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

pub fn run(Options { masters, port, output, install_dir }: &Options) -> Result<()> {
    ensure!(install_dir.is_absolute(), "--install-dir must start with /");
    ensure!(
        fs::symlink_metadata(output).is_err(),
        "{} exists, and may hold a running cluster's keys; move it away, or pass another --output",
        output.display()
    );
    let (token, [authority, certificate, key]) = (format!("{}\n", new_token()?), certificates(masters)?);
    let (there, here) = (install_dir.display(), output.display());
    let is_v6 = |host: &String| host.parse().is_ok_and(|ip: IpAddr| ip.is_ipv6());
    let addresses: Vec<_> = masters
        .iter()
        .map(|host| if is_v6(host) { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
        .collect();
    let shared = format!("YAGPCC_CLUSTER_TOKEN_FILE={there}/cluster.token\n");
    let master = format!(
        "YAGPCC_CLUSTER_LISTEN={}:{port}\n{shared}YAGPCC_CLUSTER_TLS_CERT={there}/master.crt\nYAGPCC_CLUSTER_TLS_KEY={there}/master.key\n",
        if masters.iter().any(is_v6) { "[::]" } else { "0.0.0.0" }
    );
    let segment = format!(
        "YAGPCC_ROLE=segment\nYAGPCC_MASTER={}\n{shared}YAGPCC_CLUSTER_TLS_CA={there}/ca.crt\n",
        addresses.join(",")
    );

    let make = || {
        let parent = std::path::absolute(output)?.parent().context("it has no parent")?.to_owned();
        // Made whole and then named, so that a failure leaves nothing behind.
        let staging = tempfile::tempdir_in(parent)?;
        write(
            &staging.path().join("master"),
            &[
                ("yagpcc.env", &master),
                ("cluster.token", &token),
                ("master.crt", &certificate),
                ("master.key", &key),
            ],
        )?;
        write(
            &staging.path().join("segment"),
            &[("yagpcc.env", &segment), ("cluster.token", &token), ("ca.crt", &authority)],
        )?;
        anyhow::Ok(fs::rename(staging.path(), output)?)
    };
    make().map_err(|error| anyhow!("cannot make {here}: {error}"))?;

    let start = |from: &str| {
        format!(
            "sudo install -D -m 600 -t {there} {from}/* && sudo systemd-run --unit yagpcc -p EnvironmentFile={there}/yagpcc.env"
        )
    };
    print_line(&format!(
        "Made {here}/master and {here}/segment. Both hold secrets; delete the copies once they are installed.\n\n\
         With the segments' hosts in the file `hosts`:\n\n  \
         gpscp -f hosts -r {here}/segment \"$(command -v yagpcc)\" =:\n  \
         gpssh -f hosts 'sudo install yagpcc /usr/local/bin && {} /usr/local/bin/yagpcc serve'\n\n\
         On {}:\n\n  {} \"$(command -v yagpcc)\" serve\n\n\
         Where the package is installed, leave the binary alone, and in place of systemd-run:\n\n  \
         sudo systemctl enable yagpcc && sudo systemctl restart yagpcc",
        start("segment"),
        masters.join(" and "),
        start(&format!("{here}/master"))
    ))
}
