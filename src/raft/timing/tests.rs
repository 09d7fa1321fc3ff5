use std::time::Duration;

use super::Timing;

#[tokio::test]
async fn mandate_is_longer_only_for_answers_that_came_with_a_promise() {
    let later = async || {
        tokio::time::sleep(Duration::from_millis(1)).await;
        tokio::time::Instant::now()
    };
    let (mut timing, slack, early) = (Timing::default(), Duration::from_secs(1), later().await);
    let usual = timing.mandate(1, early) - early;
    timing.set_slack(slack);
    assert_eq!(timing.mandate(1, early), early + usual);

    let asked = later().await;
    assert_eq!(timing.mandate(1, asked), asked + usual + slack);
    timing.answered_without_promise();
    assert_eq!(timing.mandate(1, asked), asked + usual);
}
