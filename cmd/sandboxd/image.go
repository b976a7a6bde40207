package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/docker/go-units"
	"github.com/urfave/cli/v3"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/imagefs"
)

func imageCommand() *cli.Command {
	return &cli.Command{
		Name:  "image",
		Usage: "manage the cache of images and installed dependencies",
		Commands: []*cli.Command{{
			Name:      "pull",
			Usage:     "fetch images, or languages' images, and warm them up",
			ArgsUsage: "REFERENCE|LANGUAGE...",
			Flags:     settingFlags(config.Jobs, config.ImageCache, config.Installs, config.Capacity),
			Action:    withRunner(mode{}, pullImages),
		}, {
			Name:      "load",
			Usage:     "add the images in a `docker save` archive or an OCI layout",
			ArgsUsage: "ARCHIVE|DIR|-",
			Flags: append(settingFlags(config.ImageCache, config.Capacity),
				&cli.StringFlag{Name: "name", Usage: "the `REFERENCE` to give the image; by default the archive's own"}),
			Action: withRunner(mode{noSandboxes: true}, loadImages),
		}, {
			Name:    "ls",
			Aliases: []string{"list"},
			Usage:   "list images and the layers built on them",
			Flags:   []cli.Flag{&cli.BoolFlag{Name: "json", Usage: "print JSON"}},
			Action:  withRunner(mode{noSandboxes: true, noArgs: true}, listImages),
		}, {
			Name:      "rm",
			Aliases:   []string{"remove"},
			Usage:     "remove images, with their layers, or single layers",
			ArgsUsage: "REFERENCE|LANGUAGE|ID...",
			Action:    withRunner(mode{noSandboxes: true}, removeImages),
		}, {
			Name:  "prune",
			Usage: "remove the layers, and the images without a name of yours, that are not in use",
			Flags: []cli.Flag{
				&cli.BoolFlag{Name: "all", Aliases: []string{"a"}, Usage: "remove every image that is not in use"},
				&cli.StringFlag{Name: "unused-for", Value: "0", HideDefault: true, Usage: "keep what was used within this `TIME`"},
			},
			Action: withRunner(mode{noSandboxes: true, noArgs: true}, pruneImages),
		}},
	}
}

// eachArgument goes on after a failure, as rm does.
func eachArgument(ctx context.Context, cmd *cli.Command, do func(arg string) error) (err error) {
	if !cmd.Args().Present() {
		return fmt.Errorf("usage: %s %s", cmd.FullName(), cmd.ArgsUsage)
	}
	for _, arg := range cmd.Args().Slice() {
		if err = errors.Join(err, do(arg)); ctx.Err() != nil {
			return ctx.Err()
		}
	}
	return err
}

func pullImages(ctx context.Context, cmd *cli.Command, a *app) error {
	return eachArgument(ctx, cmd, func(name string) error {
		if err := a.runner.Pull(ctx, name, os.Stderr); err != nil {
			return err
		}
		fmt.Println(name, "is ready")
		return nil
	})
}

func loadImages(ctx context.Context, cmd *cli.Command, a *app) error {
	if cmd.IsSet("name") && cmd.NArg() > 1 {
		return errors.New("--name takes one archive")
	}
	return eachArgument(ctx, cmd, func(path string) error {
		loaded, err := a.runner.Images().Load(ctx, path, cmd.String("name"), os.Stderr)
		for _, image := range loaded {
			fmt.Println("loaded", image.Name, image.Digest)
		}
		return err
	})
}

func listImages(_ context.Context, cmd *cli.Command, a *app) error {
	entries, err := a.runner.Images().List()
	if err != nil {
		return err
	}
	if cmd.Bool("json") {
		return json.NewEncoder(os.Stdout).Encode(append([]imagefs.Entry{}, entries...))
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "KIND\tID\tSIZE\tLAST USED\tNAME")
	for _, e := range entries {
		used := strings.ToLower(units.HumanDuration(time.Since(e.LastUsed))) + " ago"
		if e.InUse {
			used = "in use"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", e.Kind, e.ShortID(), units.BytesSize(float64(e.Size)), used, entryName(e))
	}
	return table.Flush()
}

// entryName is safe to print: a layer's description holds what a caller wrote.
func entryName(e imagefs.Entry) string {
	name := strings.TrimSpace(strings.Join(e.Names, ", ") + " " + e.Description)
	if name == "" {
		return "(no name)"
	}
	quoted := fmt.Sprintf("%.200q", name)
	return quoted[1 : len(quoted)-1]
}

func removeImages(ctx context.Context, cmd *cli.Command, a *app) error {
	return eachArgument(ctx, cmd, func(target string) error {
		if found, err := a.runner.Languages().Lookup(target); err == nil {
			target = found.Image
		}
		removed, err := a.runner.Images().Remove(target)
		if err == nil && len(removed) == 0 {
			fmt.Printf("removed the name %s; the image has others\n", target)
		}
		printRemoved(removed)
		return err
	})
}

func pruneImages(_ context.Context, cmd *cli.Command, a *app) error {
	unusedFor, err := config.ParseDuration(cmd.String("unused-for"))
	if err != nil {
		return fmt.Errorf("--unused-for: %w", err)
	}
	removed, err := a.runner.Images().Prune(imagefs.Prune{All: cmd.Bool("all"), UnusedFor: unusedFor})
	fmt.Println("freed", units.BytesSize(float64(printRemoved(removed))))
	return err
}

func printRemoved(entries []imagefs.Entry) (freed int64) {
	for _, e := range entries {
		fmt.Println("removed", e.Kind, e.ShortID(), entryName(e))
		freed += e.Size
	}
	return freed
}
