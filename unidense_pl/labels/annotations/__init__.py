"""Labels as labelling tools save them, drawn into masks of class ids: LabelMe, COCO, YOLO and GeoJSON."""
