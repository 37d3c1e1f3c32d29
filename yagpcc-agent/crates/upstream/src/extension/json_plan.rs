//! Masks the credentials in a plan that the extension has sent in JSON.

use serde_json::Value;
use yagpcc_model::sql::mask_plan;

/// Masks every string as the line `KEY: string` of a plan's text would be.
fn mask_strings(key: &str, value: &mut Value) {
    match value {
        Value::String(text) => {
            let label = format!("{key}: ");
            let line = [&*label, text].concat();
            // Masking reaches into the label only if the label itself looks like a credential.
            *text = mask_plan(&line).strip_prefix(&label).unwrap_or("********").into();
        }
        Value::Array(items) => {
            for item in items {
                mask_strings(key, item);
            }
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                mask_strings(key, field);
            }
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

/// Returns the plan with its credentials masked, or an empty string unless it is a whole JSON array or object.
///
/// It is always written anew, since a repeated key in the original could hold a value that was never looked at.
pub fn mask_json_plan(json: &str) -> String {
    match serde_json::from_str(json) {
        Ok(mut plan @ (Value::Array(_) | Value::Object(_))) => {
            mask_strings("Plan", &mut plan);
            plan.to_string()
        }
        _ => String::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_masked_wherever_they_are() {
        for field in [
            r#""Filter": "(password = 'hush'::text)""#,
            r#""Output": ["n", "pgp_sym_encrypt(s, '\u0068ush'::text)"]"#,
            r#""Foreign Program": "PGPASSWORD=hush psql""#,
            r#""Filter": "(password = 'hush')", "Filter": "true""#,
        ] {
            let masked =
                mask_json_plan(&format!(r#"[{{"Plan": {{"Plans": [{{{field}, "Alias": "t"}}]}}}}]"#));
            assert!(masked.contains(r#""Alias":"t""#) && !masked.contains("ush"), "{masked}");
        }
    }

    #[test]
    fn a_plan_that_was_cut_is_not_passed_on() {
        assert_eq!(mask_json_plan(r#"[{"Plan": {"Filter": "(password = 'hu"#), "");
    }
}
