# UniBoost's multitask fine-tuning, on the rooms of `unidense-pl render --named --out data/named`.
# For your own data, replace `root` and `sets` in an overlay.
name: uniboost
model:
  class_path: unidense_pl.language.module.UniBoostModule
  init_args:
    image_encoder: facebook/vit-mae-base
    text_encoder: google-t5/t5-small
data:
  size: 224
  batch_size: 64
  least_images: 64000
  root: data/named
  sets:
    pairs:
      kind: segments
      images: "{split}/images"
      labels: "{split}/masks"
      names: "{split}/pairs.json"
      splits: &all [train, val, test]
    objects: {kind: segments, images: "{split}/images", labels: "{split}/masks", names: objects.json, splits: *all}
    instances: {kind: objects, images: "{split}/images", labels: "{split}/instances.json", splits: *all}
    pair-instances: {kind: objects, images: "{split}/images", labels: "{split}/pair-instances.json", splits: *all}
    classes: {kind: classes, images: "{split}/classes", splits: *all}
    captions: {kind: captions, images: "{split}/images", labels: "{split}/captions.json", splits: *all}
    questions:
      kind: questions
      images: "{split}/images"
      labels: "{split}/answers.json"
      questions: "{split}/questions.json"
      splits: *all
    statements: {kind: statements, images: "{split}/two-images", labels: "{split}/statements.json", splits: *all}
    depth: {kind: values, images: "{split}/images", labels: "{split}/depth", splits: *all}
    denoising: {kind: restoration, images: "{split}/noisy", labels: "{split}/images", splits: *all}
trainer:
  max_epochs: 10
  val_check_interval: 2000
  log_every_n_steps: 11  # or it would be the same set's turn each time
  gradient_clip_val: 0.5  # so that no task outweighs the others
  strategy: ddp
  precision: bf16-mixed
