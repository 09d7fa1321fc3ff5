//! The examples that start a server of their own. Each checks its own result.

#[path = "../../../examples/alarms.rs"]
mod alarms;
#[path = "../../../examples/bank.rs"]
mod bank;
#[path = "../../../examples/webhooks.rs"]
mod webhooks;

#[test]
fn alarm_overtakes_telemetry() {
    alarms::main().unwrap();
}

#[test]
fn bank_balances_are_right() {
    bank::main().unwrap();
}

#[test]
fn webhooks_reach_each_account_in_order() {
    webhooks::main().unwrap();
}
