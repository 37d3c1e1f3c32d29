//! The well-known functions that take a credential as a plain argument.

use std::ops::Range;

/// The end of a range of positions that takes in all remaining arguments.
const REST: usize = usize::MAX;

/// Each function's name without its schema, and the positions of its secret arguments, counted from 0.
/// A function that takes a connection string, as dblink's do, needs no entry.
const FUNCTIONS: [(&str, Range<usize>); 32] = [
    // pgcrypto
    ("crypt", 0..1),
    ("dearmor", 0..1),
    ("decrypt", 1..2),
    ("decrypt_iv", 1..3),
    ("encrypt", 1..2),
    ("encrypt_iv", 1..3),
    ("hmac", 1..2),
    ("pgp_pub_decrypt", 1..3),
    ("pgp_pub_decrypt_bytea", 1..3),
    ("pgp_sym_decrypt", 1..2),
    ("pgp_sym_decrypt_bytea", 1..2),
    ("pgp_sym_encrypt", 1..2),
    ("pgp_sym_encrypt_bytea", 1..2),
    // aws_s3 and azure_storage
    ("create_aws_credentials", 0..REST),
    ("query_export_to_s3", 4..REST),
    ("table_import_from_s3", 6..REST),
    ("account_add", 1..2),
    // pgjwt
    ("algorithm_sign", 1..2),
    ("sign", 1..2),
    ("verify", 1..2),
    // pgsodium
    ("crypto_auth", 1..2),
    ("crypto_auth_verify", 2..3),
    ("crypto_pwhash", 0..1),
    ("crypto_pwhash_str", 0..1),
    ("crypto_pwhash_str_verify", 0..2),
    ("crypto_secretbox", 2..3),
    ("crypto_secretbox_open", 2..3),
    // Names that applications and compatibility packages commonly use
    ("aes_decrypt", 1..2),
    ("aes_encrypt", 1..2),
    ("authenticate", 0..REST),
    ("login", 0..REST),
    ("sign_in", 0..REST),
];

/// A pattern that matches a call of any of the [`FUNCTIONS`].
pub fn hint() -> String {
    format!(r#"\b({})"?\s*[(/-]"#, FUNCTIONS.map(|(name, _)| name).join("|"))
}

/// The positions of a function's secret arguments. `None` if it is not a known one.
pub fn secret_arguments(function: &str) -> Option<Range<usize>> {
    let (_, positions) = FUNCTIONS.iter().find(|(name, _)| name.eq_ignore_ascii_case(function))?;
    Some(positions.clone())
}
